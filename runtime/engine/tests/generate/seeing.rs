//! Prompts with images, for a model that reads each image as a run of letters.

use std::sync::atomic::AtomicUsize;

use images::{Optics, Picture, Sizing};
use powerinfer_engine::generate::{DiskCache, Placed, Reuse};
use powerinfer_engine::{Footprint, Row, Seen, Shown, StepError};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

/// It stands in the prompts for images. The model fails if it reads one as a token.
const PLACEHOLDER: u32 = FAULT;
/// The pixels along a token's side.
const SIDE: usize = 20;

#[derive(Default)]
struct Eye {
    /// The encoder waits while a test holds this.
    gate: std::sync::Mutex<()>,
    runs: AtomicUsize,
}

struct Seeing {
    model: Model,
    optics: Optics,
    scenes: Option<Vec<Vec<Shown>>>,
    eye: Arc<Eye>,
}

impl Stepper for Seeing {
    fn limits(&self) -> Limits {
        self.model.limits()
    }

    fn optics(&self) -> Option<&Optics> {
        Some(&self.optics)
    }

    fn see(&mut self, picture: &Picture) -> Result<Seen, StepError> {
        self.eye.runs.fetch_add(1, Ordering::SeqCst);
        drop(self.eye.gate.lock());
        let grid = picture.grid(&self.optics);
        Ok(Seen { grid, floats: picture.rgb().iter().step_by(3 * SIDE).take(grid[0]).map(|&red| red.into()).collect() })
    }

    fn show(&mut self, scenes: Vec<Vec<Shown>>) {
        self.scenes = Some(scenes);
    }

    fn step(&mut self, rows: &[Row], pages: &[&[u32]], logits: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        let scenes = self.scenes.take().expect("each step is shown its images");
        let read = |(index, row): (usize, &Row)| {
            assert!((row.token as usize) < LIMITS.vocabulary, "an alias has reached the model");
            let position = row.position as usize;
            let Some(image) = scenes[row.sequence].iter().find(|image| image.positions().contains(&position)) else {
                // A guess may copy nothing of an image.
                assert_ne!(row.token, PLACEHOLDER);
                return *row;
            };
            assert!(rows.iter().all(|other| other.sequence == row.sequence));
            let ends_chunk = index + 1 == rows.len() || (index + 1).is_multiple_of(self.limits().prefill_rows);
            let is_cut = ends_chunk && position + 1 < image.positions().end || index == 0 && position > image.start;
            assert!(!(self.optics.is_mutual && is_cut), "a mutual image is cut");
            Row { token: image.seen.as_ref().unwrap().floats[position - image.start] as u32, ..*row }
        };
        let rows: Vec<Row> = rows.iter().enumerate().map(read).collect();
        self.model.step(&rows, pages, logits)
    }

    fn footprint(&self) -> Footprint {
        self.model.footprint()
    }

    fn save_pages(&mut self, pages: &[u32]) -> Result<Vec<Vec<u8>>, StepError> {
        self.model.save_pages(pages)
    }

    fn restore_pages(&mut self, pages: &[u32], saved: &[Vec<u8>]) -> Result<(), StepError> {
        self.model.restore_pages(pages, saved)
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>, StepError> {
        self.model.save_state(slot)
    }

    fn restore_state(&mut self, slot: usize, state: &[u8]) -> Result<(), StepError> {
        self.model.restore_state(slot, state)
    }
}

fn start_seeing(limits: Limits, is_mutual: bool, options: Options) -> (Generator, Arc<Eye>) {
    let optics = Optics {
        patch: SIDE,
        merge: 1,
        sizing: Sizing::Filling,
        tokens: 40,
        mean: [0.0; 3],
        deviation: [1.0; 3],
        placeholder: String::new(),
        around: Default::default(),
        is_mutual,
        has_axes: false,
    };
    let eye = Arc::new(Eye::default());
    let shared = eye.clone();
    let load = move || {
        let model = Model::new(limits, Arc::default());
        Ok(Box::new(Seeing { model, optics: optics.clone(), scenes: None, eye: shared.clone() }) as Box<dyn Stepper>)
    };
    (Generator::start(load, tokenizer(), Options { times_guesses: false, ..options }).unwrap(), eye)
}

/// What the model is to read, and which runs of that come as images.
#[derive(Clone, Default)]
struct Story {
    letters: Vec<u32>,
    images: Vec<Placed>,
}

impl Story {
    fn text(mut self, letters: &[u32]) -> Self {
        self.letters.extend(letters);
        self
    }

    fn image(mut self, letters: &[u32]) -> Self {
        let row: Vec<u8> = letters.iter().flat_map(|&letter| [letter as u8; 3 * SIDE]).collect();
        let picture = Picture::new(SIDE * letters.len(), SIDE, row.repeat(SIDE));
        let start = self.letters.len();
        self.images.push(Placed { positions: start..start + letters.len(), picture: Arc::new(picture) });
        self.text(letters)
    }

    fn request(&self, count: usize) -> Request {
        let mut request = Request { images: self.images.clone(), speculate: true, ..request(&self.letters, count) };
        self.images.iter().for_each(|image| request.prompt[image.positions.clone()].fill(PLACEHOLDER));
        request
    }

    /// Checks the reply, and gives the count of cached tokens.
    fn ask(&self, generator: &Generator, reuse: Reuse) -> usize {
        let reply = generator.complete(Request { reuse, ..self.request(5) }, |_| true).unwrap();
        assert_eq!(reply.tokens, alone(&self.letters, 5));
        reply.cached_tokens
    }
}

fn ask_together(generator: &Generator, stories: &[Story], reuse: Reuse) {
    let (_tickets, events) =
        submit(generator, stories.iter().map(|story| Request { reuse, ..story.request(12) }).collect());
    let mut replies = vec![Vec::new(); stories.len()];
    for (index, event) in events {
        match event {
            Event::Token(sampled) => replies[index].push(sampled.token),
            Event::Ended(outcome) => drop(outcome.unwrap()),
            _ => {}
        }
    }
    assert_eq!(replies, Vec::from_iter(stories.iter().map(|story| alone(&story.letters, 12))));
}

fn about(image: &[u32]) -> Story {
    Story::default().text(&[1; 9]).image(image).text(&[2; 6])
}

#[test]
fn each_request_sees_its_own_images_however_small_the_cache() {
    let mut random = StdRng::seed_from_u64(1);
    let memories = [(64, 0, 0), (17, 0, 200), (17, 0, 9000), (64, 3, 9000), (17, 3, 300), (17, 1, 0)];
    for ((pages, slots, bytes), is_mutual) in memories.into_iter().flat_map(|memory| [(memory, false), (memory, true)])
    {
        let limits = Limits { pages, slots, long_rows: 30, ..LIMITS };
        let (generator, _) = start_seeing(limits, is_mutual, with_host_cache(bytes));
        for _ in 0..60 {
            let mut story = || {
                let mut story = Story::default().text(&REFRAIN[..random.random_range(0..=3)]);
                for _ in 0..random.random_range(0..4) {
                    // Two images of each size differ only in their last letter.
                    let size = [1, 7, if is_mutual { 10 } else { 13 }][random.random_range(0..3)];
                    let image = [vec![3; size - 1], vec![random.random_range(0..2)]].concat();
                    story = story.image(&image).text(&[4, 5, 4, 5][..2 * random.random_range(0..=2)]);
                }
                story.text(&[4])
            };
            ask_together(&generator, &[(); 6].map(|()| story()), Reuse::Freely);
        }
    }
}

#[test]
fn an_image_is_encoded_once_and_another_never_gets_its_cache() {
    for limits in [LIMITS, RECURRENT] {
        let (generator, eye) = start_seeing(limits, true, Options::default());
        let first = about(&[3; 10]);
        first.ask(&generator, Reuse::Freely);
        let next_turn = first.clone().text(&alone(&first.letters, 5)).text(&[7; 3]);
        assert_eq!(next_turn.ask(&generator, Reuse::Freely), 29);
        // Here the image's rows are read again, in another place.
        assert_eq!(Story::default().text(&[8]).image(&[3; 10]).text(&[2]).ask(&generator, Reuse::Freely), 0);
        assert_eq!(eye.runs.load(Ordering::SeqCst), 1);
        assert!(about(&[3, 3, 3, 3, 3, 3, 3, 3, 3, 4]).ask(&generator, Reuse::Freely) <= 9);
        assert_eq!(eye.runs.load(Ordering::SeqCst), 2);
    }
}

#[test]
fn choices_share_the_encoder_and_requests_that_are_kept_apart_do_not() {
    for limits in [LIMITS, RECURRENT] {
        let (generator, eye) = start_seeing(limits, false, with_host_cache(0));
        let story = about(&[3; 25]).image(&[4; 5]).text(&[2]);
        for (turn, reuse) in [Reuse::Freely, Reuse::Never, Reuse::Never, Reuse::Among([0; 32])].into_iter().enumerate()
        {
            ask_together(&generator, &[story.clone(), story.clone(), story.clone()], reuse);
            assert_eq!(eye.runs.load(Ordering::SeqCst), 2 * (turn + 1), "{reuse:?}");
        }
    }
}

#[test]
fn the_disk_knows_an_image_after_a_restart() {
    for limits in [LIMITS, RECURRENT] {
        let folder = tempfile::tempdir().unwrap();
        let ask = |story: &Story| {
            let disk_cache = Some(DiskCache::open(folder.path(), 1 << 20, blake3::hash(b"model")).unwrap());
            let (generator, eye) = start_seeing(limits, true, Options { disk_cache, ..Options::default() });
            (story.ask(&generator, Reuse::Freely), eye.runs.load(Ordering::SeqCst))
        };
        assert_eq!(ask(&about(&[3; 10])), (0, 1));
        assert!(matches!(ask(&about(&[3; 10])), (19.., 0)));
        assert!(matches!(ask(&about(&[4; 10])), (..=9, 1)));
    }
}

#[test]
fn a_cancelled_request_has_no_more_images_encoded() {
    let (generator, eye) = start_seeing(LIMITS, false, Options::default());
    let gate = eye.gate.lock().unwrap();
    let leaver = submit(&generator, vec![Story::default().image(&[1]).image(&[2]).text(&[3]).request(5)]);
    wait_until(|| eye.runs.load(Ordering::SeqCst) == 1);
    drop(submit(&generator, vec![about(&[4]).request(5)]));
    drop((leaver, gate));
    about(&[5]).ask(&generator, Reuse::Freely);
    assert_eq!(eye.runs.load(Ordering::SeqCst), 2);
}

#[test]
fn a_slow_encoder_is_not_taken_for_a_stuck_model() {
    let patience = Duration::from_millis(200);
    let (generator, eye) = start_seeing(LIMITS, false, Options { patience, ..Options::default() });
    // Until a step has been timed, any gets long enough.
    cached(&generator, &[1; 20], 5);
    let gate = eye.gate.lock().unwrap();
    let (_tickets, events) = submit(&generator, vec![about(&[3; 40]).request(1)]);
    wait_until(|| eye.runs.load(Ordering::SeqCst) == 1);
    std::thread::sleep(3 * patience);
    drop(gate);
    assert!(matches!(events.iter().last(), Some((_, Event::Ended(Ok(_))))));
}

#[test]
fn an_image_that_does_not_fit_its_model_or_its_place_is_refused() {
    let fail = |generator: &Generator, request| generator.complete(request, |_| true).unwrap_err();
    assert!(matches!(fail(&start(LIMITS, Options::default()).0, about(&[3]).request(1)), GenerateError::Blind));
    let (generator, eye) = start_seeing(LIMITS, true, Options::default());
    let mut short = about(&[3; 4]).request(1);
    short.images[0].positions.end -= 1;
    for request in [short, about(&[3; 11]).request(1), Story::default().image(&[3]).request(1)] {
        assert!(matches!(fail(&generator, request), GenerateError::Misplaced));
    }
    assert_eq!(eye.runs.load(Ordering::SeqCst), 0);
}
