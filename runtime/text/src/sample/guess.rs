//! Speculative sampling (arXiv:2211.17192): takes a drafter's guess as often as the model's distribution allows.

use super::draw::pick;

/// How a drafter is to choose its guesses. The nearer its distribution is to the model's, the more are taken.
#[derive(Clone, Debug, PartialEq)]
pub struct Guide {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// One for each guess, uniform in [0, 1). With none, guesses are not drawn.
    pub draws: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Guess {
    pub token: u32,
    /// How sure its drafter was of it.
    pub chance: f32,
    /// If it was drawn, each token that might have been, with its weight. Whether it is checked must then not depend on it.
    pub among: Vec<(u32, f32)>,
}

impl Guide {
    pub fn likeliest() -> Self {
        Self { temperature: 1.0, top_k: 1, top_p: 1.0, min_p: 0.0, draws: Vec::new() }
    }
}

impl Guess {
    /// A draw from these tokens by their weights. `random` is uniform in [0, 1).
    pub(super) fn judge(
        &self,
        (tokens, mut weights): (Vec<u32>, Vec<f32>),
        random: &mut dyn FnMut() -> f64,
    ) -> Option<u32> {
        let total = |weights: &mut dyn Iterator<Item = f32>| weights.map(f64::from).sum::<f64>();
        let scale = total(&mut weights.iter().copied()) / total(&mut self.among.iter().map(|&(_, weight)| weight));
        // Where the list has every token, each lies at its own number.
        let place = |token: u32| match tokens.get(token as usize) {
            Some(&found) if found == token => Some(token as usize),
            _ => tokens.iter().position(|&found| found == token),
        };
        let drawn: f64 = total(&mut self.among.iter().filter(|own| own.0 == self.token).map(|own| own.1));
        if place(self.token).is_some_and(|place| random() * drawn * scale < f64::from(weights[place])) {
            return Some(self.token);
        }
        let unchanged = weights.clone();
        for (place, drawn) in self.among.iter().filter_map(|&(token, weight)| Some((place(token)?, weight))) {
            weights[place] = (f64::from(weights[place]) - f64::from(drawn) * scale).max(0.0) as f32;
        }
        // Rounding can turn a guess down where the two distributions are equal, and nothing is left then.
        let left = if weights.iter().any(|&weight| weight > 0.0) { weights } else { unchanged };
        tokens.get(pick(&left, random()).0).copied()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::{Sampler, Sampling, Stage};

    #[test]
    fn frequencies_are_the_same_whatever_the_drafter_believes() {
        const DRAWS: usize = 20_000;
        let logits = [2.0, 1.5, -1.0, 1.0, 0.2, 0.0];
        let plain = Sampling { temperature: 0.8, seed: Some(1), ..Sampling::default() };
        let filtered = Sampling { top_k: 4, top_p: 0.9, ..plain.clone() };
        let chained = filtered.clone().ordered(vec![Stage::TopP, Stage::TopK, Stage::Temperature]);
        // The last has a token that the model lacks.
        let beliefs = [vec![(0, 4.0), (1, 2.0), (3, 1.0)], vec![(2, 1.0)], vec![(4, 1.0), (1, 1.0), (9, 1.0)]];
        for (sampling, among) in
            [plain, filtered, chained].iter().flat_map(|own| beliefs.iter().map(move |among| (own, among)))
        {
            let (mut sampler, mut random) = (Sampler::new(sampling.clone(), &[], None), StdRng::seed_from_u64(2));
            let (mut counts, mut taken) = ([[0.0f64; 6]; 2], 0.0);
            let weights: Vec<f32> = among.iter().map(|own| own.1).collect();
            for _ in 0..DRAWS {
                let guess =
                    Guess { token: among[pick(&weights, random.random()).0].0, chance: 0.0, among: among.clone() };
                let token = sampler.sample_after(&logits, &[], Some(&guess)).unwrap().token;
                taken += f64::from(token == guess.token);
                counts[0][token as usize] += 1.0;
                counts[1][sampler.sample(&logits, &[]).unwrap().token as usize] += 1.0;
            }
            let chi_squared: f64 =
                counts[0].iter().zip(counts[1]).map(|(a, b)| (a - b).powi(2) / (a + b).max(1.0)).sum();
            assert!(chi_squared < 22.0, "{counts:?} with {among:?} and {sampling:?}");
            let share = |weight: f32| DRAWS as f64 * f64::from(weight / weights.iter().sum::<f32>());
            let most: f64 = among
                .iter()
                .map(|&(token, weight)| counts[1].get(token as usize).unwrap_or(&0.0).min(share(weight)))
                .sum();
            assert!((taken - most).abs() < 0.02 * DRAWS as f64, "{taken} were taken, and {most} could be");
        }
    }
}
