def network(library):
    return library.Sequential(
        library.Linear(4, 8),
        library.LayerNorm(8),
        library.ReLU(),
        library.Dropout(0.5),
        library.Sequential(library.Linear(8, 8, bias=False), library.Tanh()),
        library.Linear(8, 3),
    ).eval()
