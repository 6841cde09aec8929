"""From a user's sources to token sequences: read, recognise the columns, render, tokenise, cut, cache and mix."""

from tunefork._data.dataset import Counts, Dataset, load_sources, weigh
from tunefork._data.forms import Options
from tunefork._data.splitting import hold_out
from tunefork._data.tokenising import Tokeniser

__all__ = ["Counts", "Dataset", "Options", "Tokeniser", "hold_out", "load_sources", "weigh"]
