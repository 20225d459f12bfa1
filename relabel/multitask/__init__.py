"""Batches for many tasks, and for two-level hierarchies. NumPy only."""

from relabel.multitask.hierarchy import HierarchyBuffer
from relabel.multitask.presets import PresetTasks
from relabel.multitask.stores import Transitions
from relabel.multitask.task_buffer import TaskBuffer

__all__ = ['HierarchyBuffer', 'PresetTasks', 'TaskBuffer', 'Transitions']
