"""How much an error in each tensor matters to the outputs: autograd and Fisher sensitivities."""
