"""Decides what a training job does before it begins: where it starts from, and which rows it trains on."""
