"""`recmill demo`: the whole path on a simulated shop. `ranking` is the demo, and the other modules its options."""
