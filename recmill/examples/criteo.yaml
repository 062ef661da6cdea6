# Criteo's display advertising log: will an advert be clicked?
# The rows have no time, so give them all one day with --date:
#   recmill run pipeline.yaml --date 2014-06-01
# With a file for each day, write `path: logs/{dt}.tsv.gz` and `holdout: 1d`, and give no date.
name: criteo

source:
  path: train.t*              # train.txt, or a sample such as train.tsv.gz
  format: csv
  delimiter: "\t"
  columns: [label, i1, i2, i3, i4, i5, i6, i7, i8, i9, i10, i11, i12, i13,
            c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13,
            c14, c15, c16, c17, c18, c19, c20, c21, c22, c23, c24, c25, c26]

labels:
  click: label

features:
  i1: &count {type: raw, normalizer: log1p}
  i2: *count
  i3: *count
  i4: *count
  i5: *count
  i6: *count
  i7: *count
  i8: *count
  i9: *count
  i10: *count
  i11: *count
  i12: *count
  i13: *count
  # Sized for a laptop. The whole log has millions of ids in some columns: raise size, and min_count with it.
  c1: &category {type: id, zch: {size: 32768, min_count: 2}}
  c2: *category
  c3: *category
  c4: *category
  c5: *category
  c6: *category
  c7: *category
  c8: *category
  c9: *category
  c10: *category
  c11: *category
  c12: *category
  c13: *category
  c14: *category
  c15: *category
  c16: *category
  c17: *category
  c18: *category
  c19: *category
  c20: *category
  c21: *category
  c22: *category
  c23: *category
  c24: *category
  c25: *category
  c26: *category

model: {type: dlrm, embedding_dim: 16}

train:
  # Chosen on a sample of 17,000 rows. For the whole log, use a batch size of a few thousand.
  batch_size: 128
  dense_optimizer: {lr: 0.003}
  embedding_l2: 0.01
  holdout: 20%
