"""Priors from gradients, heat maps, earlier explanations and backdoor triggers."""
