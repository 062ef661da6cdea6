"""From a timeline's stored events to the jagged sequences that a model attends over, in training and in serving."""
