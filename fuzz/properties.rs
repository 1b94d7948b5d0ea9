//! Gives each reader its seeds, and seeded damage to them. [`Reader::accepts`] asserts what must hold for any input.

mod readers;

use std::panic::catch_unwind;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use readers::{READERS, Reader};

const EXTREMES: [u64; 8] = [0, 1, 33, 255, 1 << 22, u32::MAX as u64, 1 << 63, u64::MAX];

fn damage(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut StdRng) {
    let (at, extreme) = (rng.random_range(0..=input.len()), EXTREMES.choose(rng).unwrap());
    let run = |len: usize| at..input.len().min(at + len);
    let (range, replacement) = match rng.random_range(0..8) {
        0 => (run(1), vec![rng.random()]),
        1 => (run(1), input[run(1)].iter().map(|byte| byte ^ 1 << rng.random_range(0..7)).collect()),
        2 => (run(4), extreme.to_le_bytes()[..4].into()),
        3 => (run(8), extreme.to_le_bytes().into()),
        4 => (run(*[1, 9, input.len()].choose(rng).unwrap()), vec![]),
        5 => {
            let other = seeds.choose(rng).unwrap();
            let piece = other.iter().skip(rng.random_range(0..other.len())).take(rng.random_range(1..40));
            (run(0), piece.copied().collect())
        }
        // Another number in place of one in a text passes the parser, and reaches the checks behind it.
        _ => {
            let start = at + input[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
            let len = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            (start..start + len, extreme.to_string().into())
        }
    };
    input.splice(range, replacement);
}

fn withstands_damage(name: &str, rounds: usize) {
    let reader: &Reader = READERS.iter().find(|reader| reader.name == name).unwrap();
    let (seeds, mut rng, mut refused) = ((reader.seeds)(), StdRng::seed_from_u64(1), 0);
    for (index, seed) in seeds.iter().enumerate() {
        assert!(reader.accepts(seed), "seed {index} is refused");
    }
    for (round, seed) in seeds.iter().cycle().take(rounds).enumerate() {
        let mut input = seed.clone();
        (0..rng.random_range(1..=2)).for_each(|_| damage(&mut input, &seeds, &mut rng));
        let accepted = catch_unwind(|| reader.accepts(&input)).unwrap_or_else(|_| panic!("in round {round}"));
        refused += usize::from(!accepted);
    }
    // Damage that is always or never refused would not be reaching the reader's checks.
    assert!(0 < refused && refused < rounds, "{refused} of {rounds} were refused");
}

#[test]
fn gguf() {
    withstands_damage("gguf", 2000);
}

#[test]
fn eyes() {
    withstands_damage("eyes", 300);
}

#[test]
fn artifact() {
    withstands_damage("artifact", 400);
}

#[test]
#[cfg_attr(windows, ignore = "needs xz")]
fn migration() {
    withstands_damage("migration", 200);
}

#[test]
fn vocabulary() {
    withstands_damage("vocabulary", 300);
}

#[test]
fn imatrix() {
    withstands_damage("imatrix", 500);
}

#[test]
fn profile() {
    withstands_damage("profile", 200);
}

#[test]
fn target() {
    withstands_damage("target", 300);
}

#[test]
fn reply() {
    withstands_damage("reply", 10_000);
}

#[test]
fn image() {
    withstands_damage("image", 2000);
}
