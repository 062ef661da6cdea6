# A simulated shop, from `recmill demo`. Edit this file, then:
#   recmill run pipeline.yaml --restart              after a change to model or train
#   recmill run pipeline.yaml --restart --rebuild    after a change to source, labels or features
name: shop
store: store

source:
  path: events/{dt}.csv       # the file's name gives each row's day
  time: ts
  joins:
    - {path: items.csv, key: item}

labels:
  click: clicked = 1

features:
  # Each id owns a row. These tables are small for the shop's turnover, so ids that have left get evicted.
  user:     {type: id, zch: {size: 2048}}
  item:     {type: id, zch: {size: 1024, buckets: 2, min_count: 2, evict: lru}}
  device:   {type: id, vocab_list: [phone, tablet, desktop]}
  category: {type: id, hash_bucket_size: 1024}
  tags:     {type: id, separator: "|", hash_bucket_size: 1024}
  taste:    {type: combo, input: [user, category], zch: {size: 16384, min_count: 2}}
  slot:     {type: raw, input: position, boundaries: [2, 3, 4, 6, 9]}
  price:    {type: raw, normalizer: log1p}

model: {type: deepfm, embedding_dim: 16}    # or dlrm

train:
  batch_size: 256
  holdout: 1d                 # scored now, and trained on when the next day arrives

airflow:                      # for `make airflow`; leave the dates out to begin with yesterday and go on for ever
  start: 2025-03-03
  end: 2025-03-16
  score: true
  wait: {settle_minutes: 0}
  spark: {conf: {spark.ui.enabled: false}}
