"""Whole jobs, made of the verbs: the recipe format, the published recipes and the demo."""
