# A simulated shop, from `recmill demo`: will a user click an item? After you edit this file, run:
#   recmill run pipeline.yaml --restart              after a change to model or train
#   recmill run pipeline.yaml --restart --rebuild    after a change to source, labels or features
name: shop
store: store                  # the folder for computed features and checkpoints

source:                       # the events: one row for each item that was shown
  path: events/{dt}.csv       # the file's name gives each row's day
  time: ts
  joins:                      # adds each item's category, tags and price
    - {path: items.csv, key: item}

labels:                       # what to predict, as a SQL expression over the columns
  click: clicked = 1

features:
  # `zch` (zero-collision hashing) gives each id a separate row of an embedding table. These tables are small on
  # purpose: when one is full, ids that have stopped occurring are evicted to make room for new ones.
  user:     {type: id, zch: {size: 2048}}
  item:     {type: id, zch: {size: 1024, buckets: 2, min_count: 2, evict: lru}}
  device:   {type: id, vocab_list: [phone, tablet, desktop]}
  category: {type: id, hash_bucket_size: 1024}
  tags:     {type: id, separator: "|", hash_bucket_size: 1024}
  taste:    {type: combo, input: [user, category], zch: {size: 16384, min_count: 2}}
  slot:     {type: raw, input: position, boundaries: [2, 3, 4, 6, 9]}
  price:    {type: raw, normalizer: log1p}

model: {type: deepfm, embedding_dim: 16}    # also dlrm, dcn_v2 and others

train:
  batch_size: 256
  holdout: 1d                 # the newest day is kept for evaluation, and trained on when the next day arrives

airflow:                      # for `make airflow`; without dates, the DAG starts with yesterday and has no end
  start: 2025-03-03
  end: 2025-03-16
  score: true
  wait: {settle_minutes: 0}
  spark: {conf: {spark.ui.enabled: false}}
