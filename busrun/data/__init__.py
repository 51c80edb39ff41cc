"""Loading data so that an epoch can be entered at any batch, and gives the same batches from there on."""
