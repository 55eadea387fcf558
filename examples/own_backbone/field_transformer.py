"""Self-attention over the fields' embeddings, in stock torch layers."""

from torch import Tensor, nn, stack


class FieldTransformer(nn.Module):
    def __init__(self, sizes: list[int], dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, dim) for size in sizes)
        for embedding in self.embeddings:  # Small, so that an unseen value stays near neutral.
            nn.init.normal_(embedding.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(dim, heads, 2 * dim, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=1)
        width = len(sizes) * dim
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, 1))

    def forward(self, codes: Tensor) -> Tensor:
        tokens = stack([embed(codes[:, at]) for at, embed in enumerate(self.embeddings)], dim=1)
        return self.head(self.encoder(tokens).flatten(1)).squeeze(1)
