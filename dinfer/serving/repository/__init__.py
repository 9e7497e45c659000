"""What there is to serve: a folder of models with their configuration, or one model."""

from dinfer.serving.repository.entries import Configuration, Entry, Repository, Stamp, Version
from dinfer.serving.repository.folder import Folder
from dinfer.serving.repository.single import SingleModel

__all__ = ["Configuration", "Entry", "Folder", "Repository", "SingleModel", "Stamp", "Version"]
