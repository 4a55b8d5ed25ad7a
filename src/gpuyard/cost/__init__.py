"""Cost estimates: a profile's bill, the comparison of purchase options, sizing advice and live prices."""
