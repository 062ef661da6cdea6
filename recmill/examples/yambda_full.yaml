# MLPerf's DLRMv4 on Yambda-5B, by Yandex (Apache 2.0): will this user hear half of this track?
# Its tables take 600 GB, and it is sized for 8 GPUs of 180 GB.
# Times count from 0, so window 299, which is scored, is 1970-10-27.
#   recmill fg full.yaml --end 1970-10-27
#   recmill train full.yaml --end 1970-10-27 --nproc 8
name: dlrmv4
store: store_full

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
  earlier:   {type: count, by: uid, refresh: event, ties: source_order, parts: 256, stub_type: true}
  is_sample: {type: expr, expr: "event_type = 'listen' and earlier >= 4086", stub_type: true}
  hour:      {type: calendar, part: hour, stub_type: true}
  action:    # a long listen, a like or a skip
    type: expr
    expr: "case when event_type = 'like' then 1 when event_type = 'listen' then if(played_ratio_pct >= 50, 0, 2) end"
    num_buckets: 3
    stub_type: true

  item:   {type: id, input: item_id, num_buckets: 9390624}
  artist: {type: id, input: artist_id, default: 0, num_buckets: 1293395}
  album:  {type: id, input: album_id, default: 0, num_buckets: 3367692}
  heard:
    type: timeline
    input: [item, artist, album, action]
    by: uid
    length: 20000
    refresh: event
    ties: source_order
    parts: 256

  user:             {type: id, input: uid, num_buckets: 1000001}
  user_artist:      {type: cross, input: [uid, artist], num_buckets: 100000000}
  user_album:       {type: cross, input: [uid, album], num_buckets: 40000000}
  user_hour:        {type: cross, input: [uid, hour], num_buckets: 24000000}
  item_hour:        {type: cross, input: [item_id, hour], num_buckets: 40000000}
  artist_hour:      {type: cross, input: [artist, hour], num_buckets: 32000000}
  user_organic:     {type: cross, input: [uid, is_organic], num_buckets: 2000000}
  user_artist_hour: {type: cross, input: [uid, artist, hour], num_buckets: 40000000}

model:
  type: dlrm_hstu
  groups:
    context: [user, user_artist, user_album, user_hour, item_hour, artist_hour, user_organic, user_artist_hour]
  quota: {of: heard_action, events: 1362}
  longest: 4096
  embedding_dim: 512
  width: 512
  layers: 3
  heads: 4
  token_hidden: [256]
  hidden: [512]
  norm: layer
  input_dropout: 0.2
  layer_dropout: 0.1
  recompute: true

train:
  batch_size: 1024            # so the learning rates are 1e-6 * 1,024 / 8,192; a batch of 8,192 does not fit
  precision: bf16
  dense_optimizer: {type: adam, lr: 1.25e-7, betas: [0.95, 0.999]}
  sparse_optimizer: {type: rowwise_adagrad, lr: 1.25e-7}
  schedule: {warmup_steps: 24000}
  clip_norm: 1.0
  embedding_l2: 0
  score_days: false
  checkpoint: {every_minutes: null}
  mlperf: {log: mlperf_full}
