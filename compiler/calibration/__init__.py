"""`--calibrate`: round a model's int4 matrices for the inputs that some texts give them, a layer at a time."""
