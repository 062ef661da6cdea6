# Two weeks of KuaiRand-Pure, by Gao et al. of Kuaishou (CC BY-SA 4.0): will a user click a video, watch it for long,
# or like it?
#   recmill run tasks.yaml
# Play and stay times and the is_* columns are known only after the event. Features use them from earlier events only.
name: kuairand_tasks
store: store-tasks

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
  user:     {type: id, input: user_id, zch: {size: 32768}}
  video:    {type: id, input: video_id, zch: {size: 16384}}
  author:   {type: id, input: author_id, zch: {size: 16384}}
  tab:      {type: id, num_buckets: 16}
  tag:      {type: id, separator: ",", zch: {size: 256}}
  duration: {type: raw, input: duration_ms, quantiles: 20}    # of the video, not of the view

  # `refresh: event` computes these up to the moment of each event, so a scoring request must supply their values.
  # To send only ids, delete it from each. `recmill score` scores stored days either way.
  clicked:       {type: history, input: video, by: user_id, length: 20, where: click = 1, refresh: event}
  user_views:    {type: count, by: user_id, refresh: event, normalizer: log1p}
  hour_views:    {type: count, by: user_id, window: 1h, refresh: event, normalizer: log1p}
  tab_views:     {type: count, by: [user_id, tab], refresh: event, normalizer: log1p}
  repeat_views:  {type: count, by: [user_id, video_id], refresh: event, normalizer: log1p}
  user_clicks:   {type: rate, input: click, by: user_id, smoothing: 5, prior: 0.45, refresh: event, normalizer: zscore}
  hour_clicks:   {type: rate, input: click, by: user_id, window: 1h, smoothing: 3, prior: 0.45, refresh: event, normalizer: zscore}
  tab_clicks:    {type: rate, input: click, by: [user_id, tab], smoothing: 3, prior: 0.45, refresh: event, normalizer: zscore}
  video_clicks:  {type: rate, input: click, by: video_id, smoothing: 20, prior: 0.45, refresh: event, normalizer: zscore}
  user_longs:    {type: rate, input: long_view, by: user_id, smoothing: 5, prior: 0.32, refresh: event, normalizer: zscore}
  tab_longs:     {type: rate, input: long_view, by: [user_id, tab], smoothing: 3, prior: 0.32, refresh: event, normalizer: zscore}
  tag_longs:     {type: rate, input: long_view, by: [user_id, tag], smoothing: 3, prior: 0.32, refresh: event, normalizer: zscore}
  video_longs:   {type: rate, input: long_view, by: video_id, smoothing: 20, prior: 0.32, refresh: event, normalizer: zscore}
  user_likes:    {type: rate, input: like, by: user_id, smoothing: 5, prior: 0.02, refresh: event, normalizer: zscore}
  video_likes:   {type: rate, input: like, by: video_id, smoothing: 20, prior: 0.02, refresh: event, normalizer: zscore}

model: {type: mmoe, embedding_dim: 16, tasks: [click, long_view, like]}

train:
  # Chosen on the days before the test, with --end 2022-05-05.
  batch_size: 256
  sparse_optimizer: {type: adagrad, lr: 0.01}
  dense_optimizer: {type: adam, lr: 0.003}
  holdout: 3d
