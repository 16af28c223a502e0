"""Boards: their URLs, firmware, links and leases."""

from regression.targets.boards.board import DEFAULT, Board, applies, every_kind, parse, registered
from regression.targets.boards.device import Device

__all__ = ["DEFAULT", "Board", "Device", "applies", "every_kind", "parse", "registered"]
