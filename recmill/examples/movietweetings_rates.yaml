# MovieTweetings 100K, by Dooms, De Pessemier and Martens (MIT licence): will a user rate a film 8 or more?
# Besides the ids, the model has point-in-time features: the user's and the film's ratings up to the day before.
#   recmill run rates.yaml
name: movietweetings_rates
store: store-rates

source:
  path: ratings.dat
  format: csv
  delimiter: "::"
  columns: [user, movie, rating, ts]
  time: ts
  keep: [rating]
  joins:
    - {path: movies.dat, format: csv, delimiter: "::", encoding: utf-8, columns: [movie, title, genres], key: movie}

labels:
  liked: rating >= 8

features:
  user:   {type: id, zch: {size: 32768}}
  movie:  {type: id, zch: {size: 16384}}
  genres: {type: id, separator: "|", hash_bucket_size: 256}

  # These use earlier days only. Their latest values are exported with the model, so a request needs just the ids.
  user_count:  {type: count, by: user, normalizer: log1p}
  user_liked:  {type: rate, input: liked, by: user, smoothing: 3, prior: 0.5, normalizer: zscore}
  user_mean:   {type: rate, input: rating, by: user, smoothing: 3, prior: 7.3, normalizer: zscore}
  movie_count: {type: count, by: movie, normalizer: log1p}
  movie_liked: {type: rate, input: liked, by: movie, smoothing: 3, prior: 0.5, normalizer: zscore}
  movie_mean:  {type: rate, input: rating, by: movie, smoothing: 3, prior: 7.3, normalizer: zscore}
  seen:        {type: history, input: movie, by: user, length: 20}

model: {type: deepfm, embedding_dim: 16}

train:
  # Chosen on the days before the test, with --end 2013-07-30.
  batch_size: 256
  sparse_optimizer: {type: adagrad, lr: 0.01}
  dense_optimizer: {type: adam, lr: 0.003}
  holdout: 20%
