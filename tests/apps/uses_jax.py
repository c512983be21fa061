"""Uses of JAX and the libraries built on it."""

from registry import DEVICE, report, use


def jax_on_device():
    import jax

    # JAX falls back to the CPU when it finds no GPU.
    assert jax.default_backend() == {"cuda": "gpu"}.get(DEVICE, DEVICE), jax.default_backend()
    return jax


@use
def flax_optax():
    jax = jax_on_device()
    import optax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.relu(linen.LayerNorm()(linen.Conv(8, (3, 3))(x)))
            return linen.Dense(4)(x.mean((1, 2)))

    net, optimizer = Net(), optax.adamw(1e-2)

    @jax.jit
    def start(key):
        x = jax.random.normal(key, (8, 8, 8, 4))
        parameters = net.init(key, x)
        return x, parameters, optimizer.init(parameters)

    @jax.jit
    def step(x, parameters, state):
        loss, gradient = jax.value_and_grad(lambda p: ((net.apply(p, x) - x[:, 0, 0]) ** 2).mean())(parameters)
        updates, state = optimizer.update(gradient, state, parameters)
        return loss, optax.apply_updates(parameters, updates), state

    x, parameters, state = start(jax.random.key(0))
    losses = []
    for _ in range(8):
        loss, parameters, state = step(x, parameters, state)
        losses.append(float(loss))
    report("losses", losses)


@use
def diffrax_and_callbacks():
    jax = jax_on_device()
    import diffrax
    import numpy

    def lorenz(_time, y, _arguments):
        return jax.numpy.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    start = jax.numpy.asarray(numpy.ones(3, "float32"))
    steps = diffrax.PIDController(rtol=1e-5, atol=1e-5)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lorenz), diffrax.Tsit5(), 0, 2, 0.01, start, stepsize_controller=steps
    )
    report("end point", solution.ys)

    @jax.jit
    def through_the_host(x):
        x = jax.pure_callback(lambda v: numpy.asarray(v)[::-1].copy(), jax.ShapeDtypeStruct(x.shape, x.dtype), x * 2)
        return jax.numpy.linalg.solve(x, x.T + 1)

    report("callback", through_the_host(numpy.random.default_rng(0).normal(size=(16, 16)).astype("float32")))


@use
def numpyro_sampling():
    jax = jax_on_device()
    import numpy
    import numpyro
    from numpyro import distributions, infer

    def model(data):
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        numpyro.sample("data", distributions.Normal(mean, 1), obs=data)

    chain = infer.MCMC(infer.NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)

    @jax.jit
    def sample(key, data):
        chain.run(key, data)
        return chain.get_samples()["mean"]

    report("samples", sample(jax.random.PRNGKey(0), numpy.random.default_rng(0).normal(3, 1, 50).astype("float32")))
