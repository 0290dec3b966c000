"""Autograd and Fisher sensitivities, which measure how much each tensor's error matters."""
