"""The default preset against stock presets and pooled training, on many unlike problems."""
