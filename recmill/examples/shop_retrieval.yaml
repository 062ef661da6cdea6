# Retrieval for the simulated shop, from `recmill demo --recommend`: which items should a user be shown?
#   recmill run retrieval.yaml --restart    after a change to model, retrieval or train
name: shop_retrieval
store: store_retrieval

source:
  path: events/{dt}.csv
  time: ts
  joins:
    - {path: items.csv, key: item}

labels:
  click: clicked = 1          # the model trains on the rows where this is 1

features:
  user:     {type: id, zch: {size: 4096}}
  item:     {type: id, zch: {size: 2048}}
  category: {type: id, hash_bucket_size: 1024}
  tags:     {type: id, separator: "|", hash_bucket_size: 1024}

# The catalogue is what can be recommended: here, the items that were shown in the last two days.
catalogue: {item: item, features: [category, tags], items: events, days: 2}

retrieval:
  user: user
  k: 50
  ranker: shop                # the model of pipeline.yaml re-ranks the retrieved items

model: {type: dssm, embedding_dim: 16}

train:
  batch_size: 128
  score_days: false
