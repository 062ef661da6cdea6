"""The objectives of rankers: a weighted sum of the tasks' losses on labelled rows.

rows           the objective of models that see one row at a time
timeline       the objective of models that also read timelines
base           what the two share
targets        a batch's labels and weights for each task
task_weights   how much each task's loss counts
base_rates     initialises each output's bias to its label's base rate
"""
