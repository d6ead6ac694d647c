"""Runs the PTX that Triton generates, all threads in step, and checks every access to memory.

Triton's interpreter runs a kernel's source. This runs what the compiler made of it: the layouts,
shuffles, shared memory, vector accesses and inline conversions. It cannot show a race, nor
anything about ptxas or the hardware.
"""

import ctypes
import functools
import re

import numpy as np

from tests.cuda.ptx_arithmetic import TYPES, bits, compute, typed

WARP = 32


@functools.cache
def parse(ptx):
    """Each parameter's size by name, the instructions, and the labels' positions."""
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index(".entry") : ptx.index("$L__func_end0")])
    header, body = ptx.split("{", 1)
    sizes = {n: int(b) // 8 for b, n in re.findall(r"\.param \.\w(\d+) .*?(\w+_param_\d+)", header)}
    instructions, labels = [], {}
    for statement in body.split(";"):
        for label in re.findall(r"(\$\w+):", statement):
            labels[label] = len(instructions)
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
        if statement and not statement.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,]+", re.sub(r"\s", "", rest))
            instructions.append((guard, *_split(opcode), operands))
    return sizes, instructions, labels


def _split(opcode):
    name, *words = opcode.split(".")
    return name, words


def _names(operand):
    return operand.strip("{}").split(",")


class Machine:
    """One launch. `regions` has the address and size of all memory that it may touch."""

    def __init__(self, ptx, grid, threads, shared_bytes, parameters, regions):
        sizes, self.instructions, self.labels = parse(ptx)
        self.parameters = dict(zip(sizes, parameters, strict=True))
        self.regions, self.shared_bytes = regions, shared_bytes
        assert f".reqntid {threads}" in ptx
        index = np.arange(np.prod(grid) * threads)
        self.block, self.lane, self.index = index // threads, index % WARP, index
        self.shared = np.full(np.prod(grid) * shared_bytes, 0xCD, np.uint8)
        self.registers = {"%tid.x": bits(index % threads), "%laneid": bits(self.lane)}
        places = np.unravel_index(self.block, grid, order="F")
        for axis, place, extent in zip("xyz", places, grid, strict=True):
            self.registers[f"%ctaid.{axis}"] = bits(place)
            self.registers[f"%nctaid.{axis}"] = self.read(str(extent))

    def run(self):
        # Threads that branch wait at their target. The earliest instruction always runs next.
        end = len(self.instructions)
        waiting, position = np.zeros_like(self.index), 0
        while position < end:
            guard, name, words, operands = self.instructions[position]
            running = waiting <= position
            self.active = running & (self.read(guard) != 0) if guard else running
            position += 1
            if name in ("bra", "ret"):
                waiting[running] = position
                waiting[self.active] = self.labels[operands[0]] if operands else end
                position = waiting.min()
            elif name not in ("bar", "barrier", "createpolicy"):
                with np.errstate(all="ignore"):
                    self.execute(name, words, *operands)

    def execute(self, name, words, target, *sources):
        if method := getattr(self, f"do_{name}", None):
            method(words, target, *sources)
        else:
            self.write(target, compute(name, words, [self.read(source) for source in sources]))

    def read(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return bits(self.read(operand[1:]) == 0)
        if operand[0] == "%":
            value = 0xDEADBEEFDEADBEEF
        elif operand == "global_smem":
            value = 0
        else:
            value = int(operand.rstrip("U").replace("0f", "0x", operand.startswith("0f")), 0)
        return np.full(self.index.shape, value % 2**64, np.uint64)

    def write(self, register, value):
        if not self.active.all():
            value = np.where(self.active, value, self.registers.get(register, 0xDEADBEEF))
        self.registers[register] = value.astype(np.uint64, copy=False)

    def do_mov(self, words, target, source):
        targets, sources = _names(target), _names(source)
        if words == ["pred"]:
            return self.write(target, self.read(source) & 1)
        width = 8 * TYPES[words[0]].itemsize // (len(targets) * len(sources))
        parts = (bits(typed(self.read(name), f"u{width}")) for name in sources)
        whole = sum(part << width * i for i, part in enumerate(parts)) if len(sources) > 1 else None
        for i, name in enumerate(targets):
            self.write(name, self.read(source) >> width * i if whole is None else whole)
        return None

    def do_shfl(self, words, target, source, lane, *_):
        lane = self.read(lane).astype(int) % WARP
        wanted = {"bfly": self.lane ^ lane, "idx": lane}[words[1]]
        self.write(target, self.read(source)[self.index - self.lane + wanted])

    def do_redux(self, words, target, source, _):
        value = self.read(source)
        if "abs" in words:
            value = compute("abs", words[-1:], [value])
        assert "NaN" not in words
        for step in (1, 2, 4, 8, 16):
            value = compute(words[1], words[-1:], [value, value[self.index ^ step]])
        self.write(target, value)

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return (self.read(base) + self.read(offset or "0")).astype(np.int64)

    def locate(self, words, address, size):
        """The memory, and the index in it of each byte that each active thread touches."""
        address = address[self.active]
        if any(word.startswith("shared") for word in words):
            memory, address = self.shared, address & 0xFFFFFFFF
            assert (address + size <= self.shared_bytes).all(), "beyond the shared memory"
            offsets = address + self.block[self.active] * self.shared_bytes
        elif address.size:
            inside = [(a, n) for a, n in self.regions if a <= address.min() <= a + n - size]
            assert inside and address.max() + size <= sum(inside[0]), "outside of every array"
            memory = np.ctypeslib.as_array(
                (ctypes.c_uint8 * inside[0][1]).from_address(inside[0][0])
            )
            offsets = address - inside[0][0]
        else:
            memory, offsets = self.shared, address
        assert not (address % size).any(), "a misaligned access"
        return memory, offsets[:, None] + np.arange(size)

    def do_ld(self, words, target, place, _cache_policy=None):
        if words[0].startswith("param"):
            return self.write(target, self.read(str(self.parameters[place.strip("[]")])))
        names, element = _names(target), TYPES[words[-1]]
        memory, index = self.locate(words, self.address(place), len(names) * element.itemsize)
        values = np.zeros((self.index.size, len(names)), element)
        values[self.active] = memory[index].view(element)
        for name, column in zip(names, bits(values).T, strict=True):
            self.write(name, column)
        return None

    def do_st(self, words, place, source):
        values = np.stack([typed(self.read(name), words[-1]) for name in _names(source)], 1)
        memory, index = self.locate(words, self.address(place), values[0].nbytes)
        memory[index] = values[self.active].view(np.uint8)

    def do_red(self, words, place, source):
        memory, index = self.locate(words, self.address(place), 4)
        combine = {"max": np.maximum, "add": np.add}[words[-2]]
        values = typed(self.read(source), words[-1])[self.active]
        combine.at(memory.view(values.dtype), index[:, 0] // 4, values)

    def do_atom(self, words, _unused_result, place, source):
        self.do_red(words, place, source)

    def matrix_bytes(self, words, place, matrix):
        """Where each thread's register lies in an 8x8 matrix of 16-bit elements."""
        assert "m8n8" in words and self.active.all()
        rows = self.locate(words, self.address(place), 16)[1][:, 0]
        first = self.index - self.lane + 8 * matrix
        row, columns = self.lane[:, None] // 4, self.lane[:, None] % 4 * 2 + np.arange(2)
        row, columns = (columns, row) if "trans" in words else (row, columns)
        elements = rows[first[:, None] + row] + 2 * columns
        return (elements[:, :, None] + np.arange(2)).reshape(-1, 4)

    def do_ldmatrix(self, words, target, place):
        names = _names(target)
        loaded = [self.shared[self.matrix_bytes(words, place, i)] for i in range(len(names))]
        for name, value in zip(names, loaded, strict=True):
            self.write(name, value.view(np.uint32)[:, 0])

    def do_stmatrix(self, words, place, source):
        for i, name in enumerate(_names(source)):
            value = typed(self.read(name), "u32")[:, None].view(np.uint8)
            self.shared[self.matrix_bytes(words, place, i)] = value
