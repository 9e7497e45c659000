"""What there is to serve: a folder of models with their configuration, or one model."""

from dinfer.repository.entries import Configuration, Entry, Repository, Stamp, Version
from dinfer.repository.folder import Folder
from dinfer.repository.single import SingleModel

__all__ = ["Configuration", "Entry", "Folder", "Repository", "SingleModel", "Stamp", "Version"]
