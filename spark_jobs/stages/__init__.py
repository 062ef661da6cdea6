"""The stages that turn selected rows into partitions, ZCH maps and point-in-time state."""
