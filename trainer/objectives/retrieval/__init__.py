"""The objectives of retrieval models: a sampled softmax of each user's chosen item against negatives.

two_tower   each row is a user against the batch's candidate items
tree        the same, with the tree of items rebuilt before each epoch
next_item   each row is a place in a user's timeline, against negatives that the batch shares
base        what they share
"""
