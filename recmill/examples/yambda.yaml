# MLPerf's DLRMv4, scaled down for a laptop, on files in the schema of Yandex's Yambda. Its results are not MLPerf-compliant.
#   recmill run pipeline.yaml
# The benchmark's learning rates suit millions of samples. To train on fewer, add:
#   --restart --set train.schedule.warmup_steps=0
#   --set train.dense_optimizer.lr=0.003 --set train.sparse_optimizer.lr=0.05
name: dlrmv4_small

source:
  path: multi_event.parquet
  time: timestamp
  time_format: s
  joins:
    - {path: artists.parquet, key: item_id}
    - {path: albums.parquet, key: item_id}
  samples: is_sample

labels:
  long_listen: coalesce(played_ratio_pct, 0) >= 50

features:
  earlier:   {type: count, by: uid, refresh: event, ties: source_order, stub_type: true}
  is_sample: {type: expr, expr: "event_type = 'listen' and earlier >= 54", stub_type: true}
  hour:      {type: calendar, part: hour, stub_type: true}
  action:    # a long listen, a like or a skip
    type: expr
    expr: "case when event_type = 'like' then 1 when event_type = 'listen' then if(played_ratio_pct >= 50, 0, 2) end"
    num_buckets: 3
    stub_type: true

  item:   {type: id, input: item_id, zch: {size: 131072}}
  artist: {type: id, input: artist_id, default: 0, zch: {size: 65536}}
  album:  {type: id, input: album_id, default: 0, zch: {size: 65536}}
  heard:
    type: timeline
    input: [item, artist, album, action]
    by: uid
    length: 200
    refresh: event
    ties: source_order

  user:             {type: id, input: uid, zch: {size: 16384}}
  user_artist:      {type: cross, input: [uid, artist], num_buckets: 100000}
  user_album:       {type: cross, input: [uid, album], num_buckets: 40000}
  user_hour:        {type: cross, input: [uid, hour], num_buckets: 24000}
  item_hour:        {type: cross, input: [item_id, hour], num_buckets: 40000}
  artist_hour:      {type: cross, input: [artist, hour], num_buckets: 32000}
  user_organic:     {type: cross, input: [uid, is_organic], num_buckets: 2000}
  user_artist_hour: {type: cross, input: [uid, artist, hour], num_buckets: 40000}

model:
  type: dlrm_hstu
  groups:
    context: [user, user_artist, user_album, user_hour, item_hour, artist_hour, user_organic, user_artist_hour]
  quota: {of: heard_action, events: 18}
  longest: 64
  embedding_dim: 16
  width: 32
  layers: 3
  heads: 4
  token_hidden: [16]
  hidden: [32]
  norm: layer
  input_dropout: 0.2
  layer_dropout: 0.1

train:
  batch_size: 128             # so the learning rates are 1e-6 * 128 / 8,192
  dense_optimizer: {type: adam, lr: 1.5625e-8, betas: [0.95, 0.999]}
  sparse_optimizer: {type: rowwise_adagrad, lr: 1.5625e-8}
  schedule: {warmup_steps: 24000}
  clip_norm: 1.0
  embedding_l2: 0
  score_days: false
  checkpoint: {every_minutes: null}
  mlperf: {log: mlperf}
