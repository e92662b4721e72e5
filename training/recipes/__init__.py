"""A recipe builds one family of models and fits it. Presets name them."""
