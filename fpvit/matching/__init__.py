"""This package scores prints: by their embeddings, by their codes and by their minutiae."""
