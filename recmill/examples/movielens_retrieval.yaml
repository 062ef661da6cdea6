# MovieLens-1M, by Harper and Konstan of GroupLens (for research only): which ten films should a user see?
# This is the usual retrieval protocol: ratings of 3 or more, of users and films with ten of those, split at random.
#   recmill run retrieval.yaml --date 2003-02-28
name: movielens_retrieval
store: store_retrieval

source:
  path: ten_core.parquet      # written by `recmill data get`, in a random order
  joins:
    - {path: users.dat, format: csv, delimiter: "::", columns: [user, gender, age, occupation, zip], key: user}
    - {path: movies.dat, format: csv, delimiter: "::", encoding: latin-1, columns: [item, title, genres], key: item}

labels:
  liked: rating >= 3

features:
  user:       {type: id, zch: {size: 8192}}
  age:        {type: id, vocab: {size: 16}}
  gender:     {type: id, vocab_list: [F, M]}
  item:       {type: id, zch: {size: 8192}}
  genres:     {type: id, separator: "|", vocab: {size: 32}, pooling: mean}
  year:       {type: expr, expr: "substring(title, -5, 4)", vocab: {size: 128}}    # Toy Story (1995)
  # For mind and tdm: add it to retrieval.features.
  seen:       {type: history, input: item, by: user, length: 20, refresh: event, ties: source_order}

catalogue: {item: item, features: [genres, year]}

retrieval:
  user: user
  features: [age, gender]
  exclude_seen: true

model: {type: dssm, embedding_dim: 64}

train:
  split: {type: random, test: 0.1, validation: 0.1}
  batch_size: 1024
  epochs: 6
  patience: 2                 # then goes back to the epoch that was best on the validation rows
