_target_: field_transformer.FieldTransformer
dim: 8
heads: 2
dropout: 0.1
