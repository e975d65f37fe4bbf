"""Routes from a function to state that changes, and the places where that state may live.

A route makes the state `S`, reads a number from it, and changes it. Its source is run in a new
Python module that starts with `SHARED`, which no route changes and so runs once, and `PRELUDE`.
"""

from typing import NamedTuple

SHARED = """
import argparse, array, builtins, collections, contextvars, copy, csv, dataclasses, datetime, enum
import functools, importlib, io, itertools, json, logging, math, operator, optparse, os, pathlib
import queue, random, re, secrets, string, sys, threading, time, types, uuid, warnings, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, pandas as pd, rich.console, scipy.sparse, scipy.special, scipy.stats
import nnkit as nn

@dataclasses.dataclass(slots=True)
class Slotted: gain: int = 1
"""
PRELUDE = """
from . import config

class Box:
    shared = 1
    def __init__(self, gain=1): self.gain = gain
    def method(self): return self.gain
    def bump(self):
        self.gain += 1
        return self.gain
    def __call__(self): return self.gain
    def __float__(self): return float(self.gain)
    def __len__(self): return self.gain
    def __getitem__(self, key): return self.gain
    def __iter__(self): yield self.gain
    def __enter__(self): return self.gain
    def __exit__(self, *error): pass
    def __radd__(self, other): return other + self.gain
    def __eq__(self, other): return self.gain == other.gain
    def __hash__(self): return 0
    def __repr__(self): return str(self.gain)
    doubled = property(lambda self: 2 * self.gain)
    ticking = property(bump)
    lazy = functools.cached_property(lambda self: self.gain)
    of_class = classmethod(lambda cls: cls.shared)
    static = staticmethod(lambda: config.gain)

class Child(Box):
    def method(self): return super().method()

class Forwarding:
    def __init__(self): vars(self)["table"] = {"gain": 1}
    def __getattr__(self, name):
        if name not in self.table: raise AttributeError(name)
        return self.table[name]

class Descriptor:
    value = 1
    def __get__(self, instance, owner): return self.value

class Described: gain = Descriptor()
class Meta(type): gain = 1
class WithMeta(metaclass=Meta): pass
class Table(dict): gain = 1
class Row(list): gain = 1
class Mixin: gain = 1
class Ignored(Warning): pass
class Mode(enum.Enum): ON = 1

class Layer(Mixin, nn.Module):
    def __init__(self): self.own = 1
    def forward(self, x): return x * self.gain * self.own

def added(log, item=1, *, counts=None):
    alias = log
    alias.append(item)
    if counts is not None: counts[KEY] += 1
    return 1

def named(box, name="gain"): return getattr(box, name)
def numbered(box, number=0): return getattr(box, f"gain{number}")
def told(file): return file.write("traced") and 1
def each(functions, value):
    for function in functions: result = function(value)
    return result

def by_keyword(box):
    match box:
        case types.SimpleNamespace(gain=gain): return gain

def passing_on(function):
    @functools.wraps(function)
    def wrapper(*arguments): return function(*arguments) * arguments[0].extra
    return wrapper

class Decorated:
    extra = 1
    method = passing_on(lambda self: 1)

def closure():
    gain = 1
    def get(): return gain
    def put(value):
        nonlocal gain
        gain = value
    get.put = put
    return get

def dispatching():
    function = functools.singledispatch(lambda value: 1)
    function.register(str, lambda value: config.gain)
    return function

def with_backward(gain):
    op = nn.custom_op(lambda x: x, lambda g, out, x: g * gain())
    def slope():
        x = nn.tensor(1.0, requires_grad=True)
        return nn.grad(op(x), x)
    return slope

def matched(box):
    match box:
        case Box(gain=gain): return gain

def entered(box):
    with box as gain: return gain

def relative():
    from .config import gain
    return gain

def counted(counts, key="a"):
    counts[key] += 1
    return counts[key]

def tallied(box):
    box.gain += 1
    return 1

def tallied_by(key):
    COUNTS[key] += len(key)
    return 1

def logged(key):
    HISTORY[key].append(1)
    HISTORY.setdefault("all", []).append(1)
    return 1

def remembered(activations):
    activations["hidden"] = nn.ones(()) * 2
    return activations["hidden"]

def memoizing():
    results = {}
    def square(n):
        if n not in results: results[n] = n * n
        return results[n]
    return square

def imported_random():
    import random
    return random.random()

def imported_numpy():
    import numpy.random
    return numpy.random.rand()

def imported_time():
    from time import perf_counter
    return perf_counter()

def on_a_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start(), thread.join()
    return found[0]

def filled(container, *items):
    for item in items: container.put(item)
    return container

def written(name, text):
    path = pathlib.Path(__file__).with_name(name)
    path.write_text(text)
    return path

def with_file(file):
    with file: return int(next(file))

def saved(value):
    path = pathlib.Path(__file__).with_name("saved.npz")
    np.savez(path, gain=value)
    return path

BUFFER, COUNTS, HISTORY = io.StringIO(), collections.Counter(), collections.defaultdict(list)
LOG, WRITER = [], csv.writer(BUFFER)
ARRAY, CLOSURE, KEPT, GAIN, KEY = np.ones(1), closure(), Box(), 1, "gain"
"""


class Route(NamedTuple):
    state: str
    read: str
    change: str = ""  # with none, reading changes it, or it changes by itself


def _routes(table):
    return [Route(*map(str.strip, line.split(" | "))) for line in table.strip().splitlines()]


# The compiled function follows these.
GUARDED = _routes("""
    Box() | S.gain | S.gain = 3
    Box() | S.gain | vars(S).update(gain=3)
    Box() | S.method() | S.gain = 3
    Box() | S.method() | S.method = lambda: 3
    Box() | S.method() | Box.method = lambda self: 3
    Box() | S.method() | S.__class__ = type("Other", (), {"method": lambda self: 3})
    Box() | S.shared | Box.shared = 3
    Box() | S.shared | S.shared = 3
    Box() | type(S).shared | Box.shared = 3
    Box() | S.__class__.shared | Box.shared = 3
    Box() | S.doubled | S.gain = 3
    Box() | S.lazy | S.lazy = 3
    Box() | S.of_class() | Box.shared = 3
    Box() | S.static() | config.gain = 3
    Box() | S() | S.gain = 3
    Box() | float(S) | S.gain = 3
    Box() | len(S) | S.gain = 3
    Box() | S["any"] | S.gain = 3
    Box() | sum(S) | S.gain = 3
    Box() | 0 + S | S.gain = 3
    Box() | 1 + (S == Box()) | S.gain = 3
    Box() | int(f"{S}") | S.gain = 3
    Box() | int("{0.gain}".format(S)) | S.gain = 3
    Box() | entered(S) | S.gain = 3
    Box() | matched(S) | S.gain = 3
    Box() | getattr(S, KEY) | S.gain = 3
    lambda box=KEPT: box.gain | S() | KEPT.gain = 3
    lambda *, box=KEPT: box.gain | S() | KEPT.gain = 3
    Box(None) | 1 if S.gain is None else 3 | S.gain = []
    Box() | named(S) | S.gain = 3
    Box() | named(S, "shared") | Box.shared = 3
    types.SimpleNamespace(gain0=1) | numbered(S) | S.gain0 = 3
    types.SimpleNamespace(gain=1) | by_keyword(S) | S.gain = 3
    [1] | each([lambda _: 0, sum], S) | S[0] = 3
    [1] | (lambda first, *rest: sum(*rest))(S, S) | S[0] = 3
    Box() | getattr(S, "later", 1) | S.later = 3
    Box() | getattr(S, "later", 1) | Box.later = 3
    Box() | 1 + hasattr(S, "gain") | del S.gain
    Box() | vars(S)["gain"] | S.gain = 3
    Box() | S.__dict__["gain"] | S.gain = 3
    Box() | operator.attrgetter("gain")(S) | S.gain = 3
    Box() | operator.methodcaller("method")(S) | S.gain = 3
    Box() | copy.deepcopy(S).gain | S.gain = 3
    Box() | Box.method(S) | S.gain = 3
    Box() | (lambda: S.gain)() | S.gain = 3
    Box() | [S.gain for _ in range(1)][0] | S.gain = 3
    Box() | (S if KEY else None).gain | S.gain = 3
    Box(Box(Box())) | S.gain.gain.gain | S.gain.gain = Box(3)
    Box().method | S() | S.__self__.gain = 3
    Child() | S.method() | S.gain = 3
    Child() | S.method() | Box.method = lambda self: 3
    Child() | S.of_class() | Child.shared = 3
    Decorated() | S.method() | S.extra = 3
    Forwarding() | S.gain | S.table["gain"] = 3
    Described() | S.gain | vars(Described)["gain"].value = 3
    WithMeta | S.gain | Meta.gain = 3
    Box | S().shared | Box.shared = 3
    Box | S().gain | Box.__init__.__defaults__ = (3,)
    Box | getattr(S, "sha" + "red"[: len(KEY)]) | Box.shared = 3
    Slotted() | S.gain | S.gain = 3
    Slotted() | dataclasses.astuple(S)[0] | S.gain = 3
    Slotted() | dataclasses.replace(S).gain | S.gain = 3
    Mode.ON | getattr(S, "gain", 1) | Mode.ON.gain = 3
    types.SimpleNamespace(gain=1) | len(repr(S)) | S.gain = 30
    argparse.Namespace(gain=1) | vars(S)[KEY] | S.gain = 3
    threading.local() | getattr(S, "gain", 1) | S.gain = 3
    threading.Event() | 1 + S.is_set() | S.set()
    contextvars.ContextVar("gain", default=1) | S.get() | S.set(3)
    weakref.ref(KEPT) | S().gain | KEPT.gain = 3
    weakref.proxy(KEPT) | S.gain | KEPT.gain = 3
    weakref.WeakValueDictionary(a=KEPT) | S["a"].gain | KEPT.gain = 3
    {"gain": 1} | S["gain"] | S["gain"] = 3
    {"gain": 1} | S[KEY] | S["gain"] = 3
    {} | S.get("gain", 1) | S["gain"] = 3
    {} | 1 + (KEY in S) | S["gain"] = 3
    {"gain": 1} | dict(**S)["gain"] | S["gain"] = 3
    {"gain": 1} | len(json.dumps(S)) | S["gain"] = 30
    {1: 0, 3: 0} | list(S)[0] | S[1] = S.pop(1)
    {KEPT: 0} | next(iter(S)).gain | KEPT.gain = 3
    {"a": [{"b": 1}]} | S["a"][0]["b"] | S["a"][0]["b"] = 3
    {"a": [Box()]} | S[KEY[1]][0].gain | S["a"][0].gain = 3
    vars(KEPT).values() | sum(S) | KEPT.gain = 3
    vars(KEPT).get | S("gain") | KEPT.gain = 3
    vars(KEPT).__getitem__ | S("gain") | KEPT.gain = 3
    types.MappingProxyType(vars(KEPT)) | S[KEY] | KEPT.gain = 3
    Table() | S.gain | S.gain = 3
    Table(a=1) | S[KEY[1]] * S.gain | Table.gain = 3
    Row([1]) | sum(S) * getattr(S, KEY) | S.gain = 3
    collections.OrderedDict(a=1, b=3) | next(iter(S.values())) | S.move_to_end("a")
    collections.defaultdict(lambda: 1) | copy.copy(S)[KEY] | S.default_factory = lambda: 3
    collections.ChainMap({}, {"gain": 1}) | S["gain"] | S.maps[1]["gain"] = 3
    collections.UserDict(gain=1) | S["gain"] | S["gain"] = 3
    collections.Counter("a") | S["a"] | S.update("aa")
    collections.deque([1]) | S[-1] | S.append(3)
    [1] | len(S) | S.append(3)
    [1] | max(S) | S[0] = 3
    [0.0] | math.copysign(1, *S) | S[0] = -0.0
    ([1],) | sum(*S) | S[0][0] = 3
    {1} | sum(S) | S.add(2)
    frozenset([KEPT]) | min(S).gain | KEPT.gain = 3
    bytearray([1]) | sum(S) | S[0] = 3
    array.array("d", [1]) | sum(S) | S[0] = 3
    memoryview(bytearray([1])) | sum(S) | S[0] = 3
    np.ones(2) | S[0] | S[0] = 3
    np.ones(2) | S.T.sum() | S[0] = 3
    np.ones(4)[::2] | S.sum() | S.base[0] = 3
    np.ones(1, [("a", "f4")])[0] | float([S][0]["a"]) | S["a"] = 3
    np.array([KEPT, None], object) | S[len(KEY) - 4].gain | KEPT.gain = 3
    np.ma.masked_array([1, 2], [0, 1]) | S.sum() | S.mask = False
    pd.Series([1.0]) | nn.tensor(S).sum() | S.iloc[0] = 3
    pd.Series([1.0]) | S.values[0] | S.iloc[0] = 3
    pd.DataFrame({"a": [1.0]}) | S["a"].mean() | S.loc[0, "a"] = 3
    scipy.sparse.csr_array([[1.0]]) | S.toarray()[0, 0] | S.data[0] = 3
    scipy.stats.norm(1) | S.mean() | S.args = (3,)
    string.Template("1") | int(S.substitute()) | S.template = "3"
    logging.getLogger(__name__) | 1 + S.isEnabledFor(5) | S.setLevel(1)
    closure() | S() | S.put(3)
    lambda: GAIN | S() | GAIN = 3
    lambda: eval("GAIN") | S() | GAIN = 3
    Box() | (lambda box: eval("box.gain"))(S) | S.gain = 3
    lambda: 1 | S() | S.__code__ = (lambda: 3).__code__
    lambda gain=1: gain | S() | S.__defaults__ = (3,)
    lambda *, gain=1: gain | S() | S.__kwdefaults__["gain"] = 3
    closure() | getattr(S, "gain", 1) | S.gain = 3
    lambda: abs(1) | S() | abs = lambda value: 3
    lambda: KEPT.gain | nn.no_grad()(S)() | KEPT.gain = 3
    nn.no_grad()(closure()) | S() | S.put(3)
    nn.compile(closure()) | S() | S.__wrapped__.put(3)
    np.vectorize(lambda _: KEPT.gain) | S(0) | KEPT.gain = 3
    np.frompyfunc(CLOSURE, 0, 1) | S() | CLOSURE.put(3)
    functools.partial(lambda gain: gain, gain=1) | S() | S.keywords["gain"] = 3
    functools.partial(Box.method, KEPT) | S() | KEPT.gain = 3
    functools.cache(lambda: GAIN) | S() | GAIN = 3; S.cache_clear()
    functools.cache(lambda: Box()) | S().gain | S().gain = 3
    functools.lru_cache(4)(lambda key: [1]) | S(0)[0] | S(0)[0] = 3
    functools.lru_cache(4)(lambda key: GAIN) | S(0) | GAIN = 3; S.cache_clear()
    dispatching() | S("text") | config.gain = 3
    dispatching() | S(0) | S.register(int, lambda value: 3)
    with_backward(lambda: GAIN) | S() | GAIN = 3
    config | S.gain | config.gain = 3
    config | getattr(S, KEY) | config.gain = 3
    config | vars(S)[KEY] | config.gain = 3
    config | getattr(S, "later", 1) | config.later = 3
    config | [S][0].get_gain() | config.gain = 3
    relative | S() | config.gain = 3
    lambda: sys.modules["world.config"].gain | S() | config.gain = 3
    lambda: NNKIT_TEST_GAIN | S() | builtins.NNKIT_TEST_GAIN = 3
    os.environ | int(S["NNKIT_TEST_GAIN"]) | S["NNKIT_TEST_GAIN"] = "3"
    os.getenv | int(S("NNKIT_TEST_GAIN")) | os.environ["NNKIT_TEST_GAIN"] = "3"
    Layer() | S(1) | Mixin.gain = 3
    Layer() | S(1) | Layer.gain = 3
    Layer() | S(1) | vars(S).update(own=3)
    Layer() | S(1) | S.__dict__["gain"] = 3
    Layer() | S(1) | object.__setattr__(S, "own", 3)
    Layer() | S.forward(1) | Layer.forward = lambda self, x: 3
    nn.LeakyReLU(1.0) | S(-nn.ones(())) | vars(S).update(negative_slope=3.0)
    nn.State(gain=1) | S.gain | S.gain = 3
    nn.from_dlpack(ARRAY) | S.sum() | ARRAY[0] = 3
    nn.Gradients() | 1 + len(S) | S[nn.ones(1)] = nn.ones(1)
    np.random.default_rng(0) | S.bit_generator.state["state"]["state"] % 1000 | S.random()
""")

# Nothing can follow these, so they raise.
REFUSED = _routes("""
    itertools.count() | next(S) >= 5
    itertools.cycle([1] * 9 + [3]) | next(S)
    iter([1] * 9 + [3]) | next(S)
    iter([1] * 9 + [3]).__next__ | S()
    (n // 9 for n in range(99)) | next(S)
    map(abs, [1] * 9) | [S][0].__next__()
    {"a": zip(range(99))} | next(S["a"])[0] > 9
    functools.partial(next, itertools.count()) | S() > 9
    Box() | S.bump() > 9
    Box() | S.ticking > 9
    Box() | setattr(S, KEY, getattr(S, KEY) + 1) or getattr(S, KEY) > 9
    {"a": 0} | counted(S) > 9
    collections.Counter() | counted(S) > 9
    collections.defaultdict(int) | counted(S) > 9
    collections.UserDict(a=0) | counted(S) > 9
    {"a": np.zeros(())} | counted(S) > 9
    {"a": Box()} | S.update(a=Box(S["a"].gain + 1)) or S["a"].gain > 9
    np.zeros(1) | counted(S, 0) > 9
    [1] * 9 | S.pop()
    [] | added(S) and len(S) > 9
    [] | each([added, len], S) > 9
    types.SimpleNamespace(gain=iter([1] * 9)) | next(named(S))
    types.SimpleNamespace(gain0=iter([1] * 9)) | next(numbered(S))
    io.StringIO("1113") | print(digit := S.read(1)) or int(digit)
    io.TextIOWrapper(io.BufferedWriter(io.BytesIO())) | told(S) and S.tell() > 99
    time | named(S, "time")() > 0
    [] | S.append(0) or len(S) > 9
    set(range(9)) | S.pop() > 5
    collections.deque([1, 1, 1, 1, 3]) | S.rotate() or S[2]
    filled(queue.Queue(), 1, 1, 1, 3) | S.get()
    filled(queue.SimpleQueue(), 1, 1, 1, 3) | S.get()
    io.StringIO("1113") | int(S.read(1))
    written("gain", "1") | int(S.read_text())
    written("gain", "1") | S.exists()
    written("gain", "1") | os.path.getsize(S)
    written("gain", "1") | np.loadtxt(S)
    written("gain", "1") | with_file(open(S))
    saved(1.0) | nn.checkpoint.read(S)["gain"]
    random | S.random() > 1e-9
    random.random | S() > 1e-9
    random.Random(0) | S.gauss() > -9
    random.Random | S().random() > 1e-9
    random.SystemRandom() | S.random() > 1e-9
    random | getattr(S, "ran" + KEY[:0] + "dom")() > 1e-9
    imported_random | S() > 1e-9
    imported_numpy | S() > 1e-9
    np | S.random.rand() > 1e-9
    np.random | [S][0].rand() > 1e-9
    np.random.sample | S() > 1e-9
    np.random.RandomState(0) | S.rand() > 1e-9
    np.random.default_rng(0) | S.random() > 1e-9
    np.random.default_rng(0) | S.spawn(1)[0].random() > 1e-9
    np.random | S.RandomState().rand() > 1e-9
    np.random.default_rng | S().random() > 1e-9
    np.random.SeedSequence(0) | np.random.default_rng(S.spawn(1)[0]).random() > 1e-9
    scipy.stats.bernoulli | S.rvs(1 - 1e-9)
    scipy.stats.norm() | S.rvs() > -9
    scipy.sparse.random | S(2, 2, 1).sum() > 0
    pd.Series([1.0, 1.0]) | S.sample().iloc[0]
    secrets.randbelow | S(10**9) > 0
    uuid.uuid4 | S().int > 0
    os.urandom | len(S(1))
    time | S.time() > 0
    time.monotonic | S() > 0
    time | getattr(S, "ti" + KEY[:0] + "me")() > 0
    imported_time | S() > 0
    functools.partial(time.time) | S() > 0
    iter(time.time, None) | next(S) > 0
    collections.defaultdict(time.time) | copy.copy(S)[0] > 0
    datetime.datetime | S.now().year
    datetime.date(2000, 1, 1) | [S][0].today().year
    np.datetime64 | S("now").item().year
    pd.Timestamp | S("now").year
    os.getpid | S() > 0
    os.cpu_count | S()
    np.geterr | len(S())
    nn.get_num_threads | S()
    lambda: globals()["GAIN"] | S()
    lambda: sys._getframe().f_globals["GAIN"] | S()
    importlib.import_module | S("world.config").gain
    lambda: __import__("world").GAIN | S()
    lambda: sys.modules[__name__].GAIN | S()
    lambda: GAIN | on_a_thread(S)
    ThreadPoolExecutor(1) | S.submit(lambda: GAIN).result()
""")

# Ordinary programs: the state changes, or seems to, but no result depends on that.
HARMLESS = _routes("""
    None | print("loss", KEPT, file=sys.stderr) or 1
    io.TextIOWrapper(io.BufferedWriter(io.BytesIO())) | print("traced", file=S) or 1
    None | print("traced", file=BUFFER) or BUFFER.write("traced")
    logging.getLogger("world") | S.warning("at %s", KEPT) or 1
    logging | S.getLogger("world").error("traced") or 1
    rich.console.Console() | S.log("traced") or 1
    warnings | S.warn("old", Ignored) or 1
    math | S.sqrt(S.pi) + S.factorial(3)
    np | S.linspace(0, 1, 3).sum() + S.fft.fftfreq(4)[1] + S.linalg.norm([3, 4])
    scipy.special | S.comb(4, 2) + S.erf(1)
    nn.functional | getattr(S, "re" + KEY[:0] + "lu")(nn.ones(()))
    np.random | S.default_rng(0).random() + S.RandomState(1).rand()
    random.Random | S(0).random()
    np.random.default_rng(0) | S.random() if not KEY else 1
    time | S.time() if not KEY else 1
    types.SimpleNamespace(gain=1, clock=time.time, data=iter([]), rng=random.Random()) | [S][0].gain
    Slotted | dataclasses.asdict(dataclasses.replace(S(2), gain=3))["gain"]
    collections.namedtuple("Pair", "a b") | S(1, 2)._replace(a=3).a
    functools.cache(math.factorial) | S(3)
    functools.cache(lambda n: np.tri(n)) | S(3).sum()
    functools.lru_cache(2)(lambda n: n + 1) | S(1) + S(2)
    functools.cache(lambda: written("gain", "2").read_text()) | int(S())
    memoizing() | S(3)
    Box() | S.lazy
    Mode | S.ON.value + (S(1) is S.ON) + len(S)
    itertools | sum(S.islice(S.count(), 3))
    threading.Lock() | entered(S)
    pathlib.PurePath("a/b") | len((S / "c").name)
    re.compile("g") | len(S.sub("", KEY)) + len(re.split("a", KEY))
    datetime.timedelta(1) | (S * 2).days
    os.path | len(S.join("a", "b"))
    pd | isinstance(KEY, (S.Series, S.Timestamp)) + 1
    Box() | tallied(S)
    None | added(LOG) + added([], counts=COUNTS) + told(BUFFER)
    None | COUNTS.update("a") or WRITER.writerow([1]) and 1
    lambda log=[]: added(log) | S()
    types.SimpleNamespace(gain=1, gain0=1, data=iter([])) | named(S) + numbered(S) + by_keyword(S)
    tallied_by | S(KEY)
    logged | S(KEY)
    {} | remembered(S)
""")

# Each defines `function`, with {read} for the route's read, and gives its other `arguments`.
PLACES = {
    "global": "def function(x): return x * ({read})",
    "closure": """
        def make(S): return lambda x: x * ({read})
        function = make(S)
    """,
    "default": "def function(x, S=S): return x * ({read})",
    "helper": """
        def helper(): return {read}
        def function(x): return x * helper()
    """,
    "item": """
        def helper(S): return {read}
        TABLE = {{"state": [S]}}
        def function(x): return x * helper(TABLE["state"][0])
    """,
    "argument": """
        def function(x, holder):
            S = holder.state
            return x * ({read})
        arguments = [Box()]
        arguments[0].state = S
    """,
    "trainer": """
        class Trainer:
            def step(self, x):
                S = self.state
                return x * ({read})
        function = Trainer().step
        function.__self__.state = S
    """,
    "class": """
        class Settings: state = [S]
        def function(x):
            (S,) = Settings().state
            return x * ({read})
    """,
    "layer": """
        class Model(nn.Module):
            def forward(self, x):
                S = self.holder.state
                return x * ({read})
        function = nn.Sequential(Model())
        function[0].holder = Box()
        function[0].holder.state = S
    """,
    "other module": """
        config.state = S
        def function(x):
            from .config import state as S
            return x * ({read})
    """,
    "library's object": """
        HOLDER = optparse.Values()
        HOLDER.state = S
        def helper(holder):
            S = holder.state
            return {read}
        def function(x): return x * helper(*[HOLDER])
    """,
}
