"""A FileSource's chunks and digests, piece by piece, with no loader between."""


def read_chunks(source):
    return [chunk for file, piece in source.pieces() for chunk in source.read_piece(file, piece)]


def digests_of(source, key=None):
    return [digest for chunk in read_chunks(source) for digest in chunk.digests(key).tolist()]
