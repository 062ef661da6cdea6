# MovieTweetings 100K, by Dooms, De Pessemier and Martens (MIT licence): will a user rate a film 8 or more?
#   recmill run pipeline.yaml
name: movietweetings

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

model: {type: deepfm, embedding_dim: 16}

train:
  batch_size: 256
  holdout: 20%
