//! Compiles a model in several ways, runs each, and measures how far its logits are from the expected ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use artifact::Artifact;
use compiler::{CacheType, Compilation, Options, Source, Split, Target};
use engine::cpu::Isa;
use engine::{Devices, Engine, HandOff, Row, Settings, Stepper};
use models::reference;
use models::synthetic::Spec;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

/// Steps of these sizes use the prefill schedule and every decode schedule, full and partly full, and cross a page.
pub const SHORT: &[usize] = &[19, 1, 2, 3, 8, 1];
/// These cross a prefill chunk, and many stretches of attention.
pub const LONG: &[usize] = &[512, 1, 2, 300, 7, 4, 65, 1, 1];

/// One way to compile.
#[derive(Clone, Debug)]
pub struct Way {
    pub target: String,
    pub options: Options,
}

/// Keeping kernels here spares LLVM, and lets the tests travel to a machine that has none.
fn cache() -> PathBuf {
    let cache = std::env::var_os("POWERINFER_CACHE").map_or(PathBuf::from(env!("CARGO_TARGET_TMPDIR")), PathBuf::from);
    std::fs::create_dir_all(&cache).unwrap();
    cache
}

/// The simulator reads no PTX or SPIR-V. A test's name tells whether it has a device, and its thread has that name unless
/// the tests run one at a time.
fn needs_code() -> bool {
    let has_device = |name: &str| name == "main" || name.contains("real_gpu") || name.contains("lavapipe");
    std::env::var_os("POWERINFER_TEST_PTX").is_some() || std::thread::current().name().is_none_or(has_device)
}

pub fn on(target: &str) -> Way {
    let kernel_cache = Some(cache().join("kernels"));
    let options = Options { context: Some(2048), kernel_cache, emits_code: needs_code(), ..Options::default() };
    Way { target: target.to_owned(), options }
}

/// Compiles for a target file with this text.
pub fn described(text: &str) -> Way {
    let name = format!("{}/{}.toml", cache().display(), &blake3::hash(text.as_bytes()).to_hex()[..8]);
    let file = tempfile::NamedTempFile::new_in(cache()).unwrap();
    std::fs::write(&file, text).unwrap();
    file.persist(&name).unwrap();
    on(&name)
}

impl Way {
    pub fn hot(mut self, fraction: f64) -> Self {
        self.options.hot_fraction = Some(fraction);
        self
    }

    pub fn eight_bit(mut self) -> Self {
        self.options.kv = CacheType::Q8;
        self
    }

    pub fn no_stream(mut self) -> Self {
        self.options.stream = false;
        self
    }

    pub fn split(mut self, split: Split) -> Self {
        self.options.split = Some(split);
        self
    }

    fn label(&self) -> String {
        let Options { hot_fraction, stream, split, kv, .. } = self.options;
        format!("{}, hot {hot_fraction:?}, stream {stream}, split {split:?}, {kv} cache", self.target)
    }

    pub fn write(&self, source: &Source, folder: &Path) -> PathBuf {
        let path = folder.join("model.pinfer");
        let context = self.options.context.map(|context| context.min(source.model.graph.max_context));
        let options = Options { context, ..self.options.clone() };
        let compilation = Compilation::plan(source, &Target::parse(&self.target).unwrap(), &options).unwrap();
        compilation.write(&path, &mut |_| ()).unwrap();
        path
    }

    pub fn compile(&self, source: &Source) -> Arc<Artifact> {
        let folder = TempDir::new().unwrap();
        // The mapping outlives the file's name.
        Arc::new(Artifact::open(&self.write(source, folder.path())).unwrap())
    }
}

/// The ways that GPU code is checked: as `dp4a` and as `mma` kernels, from no hot neurons to all.
pub fn gpu_ways() -> Vec<Way> {
    let ways = |card| [on(card), on(card).hot(0.4), on(card).hot(0.0)];
    [ways("1050ti"), ways("h100")].into_iter().flatten().chain([on("1050ti").hot(0.4).no_stream()]).collect()
}

pub fn cpu_paths() -> Vec<Settings> {
    Isa::available()
        .into_iter()
        .map(|isa| Settings { isa: Some(isa), threads: Some(2), ..Settings::default() })
        .collect()
}

pub fn simulated() -> Vec<Settings> {
    vec![Settings { devices: Devices::Simulated, threads: Some(1), ..Settings::default() }]
}

/// Both lowerings of hand-offs, with every planned GPU on card 0. `POWERINFER_HANDOFF` leaves only the one it names.
pub fn real_gpu() -> Vec<Settings> {
    let hand_offs = match std::env::var_os("POWERINFER_HANDOFF") {
        Some(_) => vec![None],
        None => vec![Some(HandOff::Flags), Some(HandOff::Segments)],
    };
    // Timing would change which experts the CPU takes, and so the rounding.
    let usual =
        Settings { devices: Devices::Cards(vec![0; 3]), threads: Some(2), cpu_pace: Some(0.0), ..Settings::default() };
    let settings = |hand_off| Settings { hand_off, ..usual.clone() };
    hand_offs.into_iter().map(settings).collect()
}

pub fn open(path: &Path) -> Source {
    Source::open(path, Default::default()).unwrap()
}

pub fn generate(spec: &Spec) -> Source {
    let folder = TempDir::new().unwrap();
    spec.write(folder.path().join("model.gguf")).unwrap();
    open(&folder.path().join("model.gguf"))
}

pub fn random_tokens(count: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(0..vocabulary as u32)).collect()
}

/// All the cache's pages, out of order.
pub fn shuffled_pages(engine: &Engine) -> Vec<u32> {
    let mut pages: Vec<u32> = (0..engine.limits().pages as u32).collect();
    pages.shuffle(&mut StdRng::seed_from_u64(3));
    pages
}

/// The logits after each token. Steps take the sizes in `steps` in turn, over and over.
pub fn logits(engine: &mut Engine, tokens: &[u32], steps: &[usize]) -> Vec<Vec<f32>> {
    logits_watching(engine, tokens, steps, |_, _| ())
}

/// The same, with a call after each step that tells its number of rows.
pub fn logits_watching(
    engine: &mut Engine,
    tokens: &[u32],
    steps: &[usize],
    mut watch: impl FnMut(&mut Engine, usize),
) -> Vec<Vec<f32>> {
    let (pages, mut all) = (shuffled_pages(engine), vec![]);
    let row = |(&token, position)| Row { token, position, sequence: 0, wants_logits: true };
    let rows: Vec<Row> = tokens.iter().zip(0..).map(row).collect();
    let mut rest = &rows[..];
    for &size in steps.iter().cycle() {
        let Some(step) = rest.split_off(..size.min(rest.len())).filter(|step| !step.is_empty()) else { break };
        engine.step(step, &[&pages], &mut |_, logits| all.push(logits.to_vec())).unwrap();
        watch(engine, step.len());
    }
    all
}

#[derive(Clone, Copy, Debug)]
pub struct Divergence {
    pub mean: f64,
    pub worst: f64,
}

/// For compiled dense models.
pub const BOUND: Divergence = Divergence { mean: 2e-3, worst: 2e-2 };
/// The same with an 8-bit cache.
pub const EIGHT_BIT_BOUND: Divergence = Divergence { mean: 4e-3, worst: 4e-2 };

impl Divergence {
    pub fn of<'a>(pairs: impl Iterator<Item = (&'a Vec<f32>, &'a Vec<f32>)>) -> Self {
        let each: Vec<f64> = pairs.map(|(expected, found)| reference::kl(expected, found)).collect();
        Self { mean: each.iter().sum::<f64>() / each.len() as f64, worst: each.iter().copied().fold(0.0, f64::max) }
    }

    pub fn assert_within(self, bound: Self, what: &str) {
        println!("{what}: mean KL {:.2e}, worst {:.2e}", self.mean, self.worst);
        assert!(self.mean <= bound.mean && self.worst <= bound.worst, "{what}: {self:?} is beyond {bound:?}");
    }
}

/// A model compiled in several ways.
pub struct Subject {
    name: String,
    pub source: Source,
    artifacts: Vec<(String, Arc<Artifact>)>,
}

impl Subject {
    pub fn new(name: &str, source: Source, ways: &[Way]) -> Self {
        let artifacts = ways.iter().map(|way| (way.label(), way.compile(&source))).collect();
        Self { name: name.to_owned(), source, artifacts }
    }

    pub fn generated(spec: &Spec, ways: &[Way]) -> Self {
        Self::new(&format!("{} {:?} of width {}", spec.architecture, spec.types, spec.width), generate(spec), ways)
    }

    /// Loads each artifact with each of the settings.
    pub fn for_each_engine(&self, settings: &[Settings], mut check: impl FnMut(&mut Engine, &str)) {
        for ((way, artifact), settings) in self.artifacts.iter().flat_map(|a| settings.iter().map(move |s| (a, s))) {
            let what = format!("{} on {way}, {:?}, {:?}", self.name, settings.isa, settings.hand_off);
            check(&mut Engine::load(artifact, settings).unwrap_or_else(|error| panic!("{what}: {error}")), &what);
        }
    }

    pub fn assert_matches_reference(&self, settings: &[Settings], steps: &[usize], bound: Divergence) {
        let tokens = random_tokens(steps.iter().sum(), self.source.model.graph.vocabulary_size(), 1);
        let mut expected = None;
        self.for_each_engine(settings, |engine, what| {
            let expected = expected.get_or_insert_with(|| reference::logits(&self.source.model, &tokens));
            let found = logits(engine, &tokens, steps);
            assert_eq!(found.len(), tokens.len());
            Divergence::of(expected.iter().zip(&found)).assert_within(bound, what);
        });
    }
}
