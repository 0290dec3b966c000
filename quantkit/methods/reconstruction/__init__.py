"""Layer reconstruction: regress each layer on its quantized inputs, then round it by GPTQ.

    reconstruct.py  walks the layers, with a float and a quantized stream of the samples
    layer_fit.py    the steps for one layer; channel importance, bias correction, activation fit
    rows.py         the positions that the fit sees; Fisher weights, the activations' slopes
    moments.py      the sums over the rows: the Hessian, and the covariance with the residuals
    regression.py   the ridge regression with its damping and shrinkage
    gptq.py         the rounding with error feedback, and the search for the weight's range
    blocks.py       linear algebra that gives the same bytes on any number of threads

A layer computes `matrices @ patches + bias` in each of its groups. A *row* is one output position
in one sample. A *column* is one element of the input patch. A *problem* is one Hessian with the
outputs that share it: a group, or a single output if each output weights the rows in its own way.
"""
