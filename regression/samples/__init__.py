"""Samples and labels from files, from Python or from a seeded generator."""

from regression.samples.download import fetch
from regression.samples.generator import generate
from regression.samples.labels import load_labels
from regression.samples.loader import Loaded, coerce, load
from regression.samples.options import Options, Source
from regression.samples.sample_set import SampleSet

__all__ = ["Loaded", "Options", "SampleSet", "Source", "coerce", "fetch", "generate", "load", "load_labels"]
