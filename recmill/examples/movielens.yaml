# MovieLens-1M, by Harper and Konstan of GroupLens (for research only): will a user rate a film 4 or more?
# This is the usual ranking protocol: ratings of 3 are dropped, and rows are split at random.
# The protocol ignores time, so give all rows one day with --date:
#   recmill run pipeline.yaml --date 2003-02-28
name: movielens

source:
  path: ratings.dat*          # ratings.dat, or ratings.dat.gz
  format: csv
  delimiter: "::"
  columns: [user, item, rating, ts]
  where: rating != 3
  joins:
    - {path: users.dat, format: csv, delimiter: "::", columns: [user, gender, age, occupation, zip], key: user}
    - {path: movies.dat, format: csv, delimiter: "::", encoding: latin-1, columns: [item, title, genres], key: item}

labels:
  liked: rating >= 4

features:
  user:       {type: id, zch: {size: 8192}}
  item:       {type: id, zch: {size: 8192}}
  age:        {type: id, vocab: {size: 16}}
  gender:     {type: id, vocab_list: [F, M]}
  occupation: {type: id, num_buckets: 21}
  genres:     {type: id, separator: "|", vocab: {size: 32}, pooling: mean}
  year:       {type: expr, expr: "substring(title, -5, 4)", vocab: {size: 128}}    # Toy Story (1995)

model: {type: deepfm, embedding_dim: 16}

train:
  split: {type: random, test: 0.1, validation: 0.1}
  batch_size: 4096
  epochs: 10
  patience: 2                 # then goes back to the epoch that was best on the validation rows
  # Chosen on the validation rows.
  sparse_optimizer: {type: rowwise_adagrad, lr: 0.1}
  dense_optimizer: {type: adam, lr: 0.003}
  embedding_l2: 0.003
