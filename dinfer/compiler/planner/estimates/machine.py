from dinfer.machine import available_cores, available_memory, fingerprint

__all__ = ["available_cores", "available_memory", "fingerprint"]
