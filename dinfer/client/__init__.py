"""Clients for dinfer, or any server of the Open Inference Protocol."""

from dinfer.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
