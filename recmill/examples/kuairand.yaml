# Two weeks of KuaiRand-Pure, by Gao et al. of Kuaishou (CC BY-SA 4.0): will a user click a video?
#   recmill run pipeline.yaml
# Play and stay times and the is_* columns are known only after the event, so as features they would leak the label.
name: kuairand

source:
  path: log/dt={dt}
  format: parquet
  time: time_ms
  timezone: Asia/Shanghai
  joins:
    - {path: video_features_basic_pure.csv, key: video_id}

labels:
  click: is_click
  long_view: long_view
  like: is_like

features:
  user:   {type: id, input: user_id, zch: {size: 32768}}
  video:  {type: id, input: video_id, zch: {size: 16384}}
  author: {type: id, input: author_id, zch: {size: 16384}}
  tab:    {type: id, num_buckets: 16}
  tag:    {type: id, separator: ",", zch: {size: 256}}

model: {type: deepfm, embedding_dim: 16, label: click}

train:
  batch_size: 256
  holdout: 3d
