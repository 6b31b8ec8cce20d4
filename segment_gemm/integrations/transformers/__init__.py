"""The experts back end for Transformers. Its modules import that library."""
