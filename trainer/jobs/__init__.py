"""What the commands run: each job puts the lower layers together."""
