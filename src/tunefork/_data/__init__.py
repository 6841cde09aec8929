"""From a user's file to token sequences: read, recognise the columns, render, tokenise, cut."""

from tunefork._data.dataset import Counts, Dataset, load_dataset
from tunefork._data.records import Records, read_records

__all__ = ["Counts", "Dataset", "Records", "load_dataset", "read_records"]
