class Tensor(list):
    def tolist(self):
        return list(self)


def tensor(rows):
    return Tensor(map(Tensor, rows))
