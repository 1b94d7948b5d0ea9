//! Decides how many guesses a step checks, from their odds and from what wider steps have cost on this machine.
//!
//! Extra rows are nearly free while a step waits for its weights, and dear once it waits for arithmetic or for more
//! experts. Only timing tells which, so that is what turns speculation off.

use std::collections::HashMap;
use std::time::Duration;

use text::Guess;

/// What an extra row is taken to add to a step's time until that has been measured.
const FIRST_ROW_COST: f32 = 0.15;
/// The odds are estimates, so a step must promise this much more than a plain one.
const LEAST_GAIN: f32 = 1.05;
/// Plain steps slow down as the context grows, so one is timed at least this often.
const MOST_STEPS_UNTIMED: usize = 32;
/// The weight of a new timing.
const LEARNING: f32 = 0.25;
/// The same for a wide step. Each one that does not pay is time lost, so few must be enough.
const COST_LEARNING: f32 = 0.5;
/// With each plain step a cost moves this far back to its first value, so that one bad timing does not last for ever.
const FORGETTING: f32 = 1.0 / 2048.0;

/// What a drafter's guess is taken to cost, as a share of a plain step, until that has been measured.
const FIRST_GUESS_COST: f32 = 0.1;
/// The share of its guesses that is taken to be right, before any was checked.
const FIRST_ACCEPTANCE: f32 = 0.7;
/// The weight of a guess's outcome, once there have been many. Until then all weigh alike.
const JUDGING: f32 = 1.0 / 32.0;
/// The first share counts as so many outcomes.
const FIRST_OUTCOMES: f32 = 4.0;
/// With each plain step that share moves this far back to its first value, so that a drafter which failed is tried again.
const FORGIVING: f32 = 1.0 / 1024.0;
/// Guesses are told apart by how sure their drafter was, in so many classes.
const CLASSES: usize = 5;

/// The guesses that a sequence could have checked.
pub(super) struct Offer {
    /// For each, that it and all before it are right.
    pub odds: Vec<f32>,
    /// Whether a drafter would have to make them.
    pub is_drafted: bool,
}

pub(super) struct Payoff {
    /// The seconds of a plain step for the sequences that are running.
    plain_seconds: Option<f32>,
    steps_untimed: usize,
    /// By members and rows, a step's time over a plain one's.
    costs: HashMap<(usize, usize), f32>,
    /// The same for each of the drafter's guesses.
    guess_cost: f32,
    /// The share of those that is right, where all before them are.
    acceptance: f32,
    /// How many outcomes that rests on.
    outcomes: f32,
    /// The share for each class.
    by_chance: [f32; CLASSES],
}

impl Default for Payoff {
    fn default() -> Self {
        Self {
            plain_seconds: None,
            steps_untimed: 0,
            costs: HashMap::new(),
            guess_cost: FIRST_GUESS_COST,
            acceptance: FIRST_ACCEPTANCE,
            outcomes: FIRST_OUTCOMES,
            by_chance: std::array::from_fn(|class| (class + 2) as f32 / (CLASSES + 1) as f32),
        }
    }
}

fn class(guess: &Guess) -> usize {
    ((guess.chance * CLASSES as f32) as usize).min(CLASSES - 1)
}

fn first_cost(members: usize, rows: usize) -> f32 {
    1.0 + FIRST_ROW_COST * (rows - members) as f32
}

impl Payoff {
    /// Other sequences are running now, so a plain step takes another time.
    pub fn restart(&mut self) {
        self.plain_seconds = None;
    }

    /// A width that has not been timed costs as much for each extra row as the nearest one that has.
    fn cost(&self, members: usize, rows: usize) -> f32 {
        let timed = self.costs.iter().filter(|(shape, _)| shape.0 == members);
        let nearest = timed.min_by_key(|(shape, _)| (shape.1.abs_diff(rows), shape.1));
        nearest.map_or(first_cost(members, rows), |(&(_, timed), cost)| {
            1.0 + (cost - 1.0) * (rows - members) as f32 / (timed - members) as f32
        })
    }

    /// For so many of the drafter's guesses, before they are made.
    pub fn drafter_odds(&self, count: usize) -> Vec<f32> {
        (1..=count as i32).map(|depth| self.acceptance.powi(depth)).collect()
    }

    /// How many of each member's guesses are worth checking, or else as many of a `fixed` number as there are rows for.
    pub fn choose(&self, offers: &[Offer], most_rows: usize, fixed: Option<usize>) -> Vec<usize> {
        let members = offers.len();
        if let Some(fixed) = fixed {
            return offers.iter().map(|offer| offer.odds.len().min(fixed).min(most_rows / members - 1)).collect();
        }
        let odds =
            offers.iter().enumerate().flat_map(|(member, offer)| offer.odds.iter().map(move |&odds| (odds, member)));
        let is_timed = self.plain_seconds.is_some() && self.steps_untimed < MOST_STEPS_UNTIMED;
        let mut likeliest: Vec<(f32, usize)> = odds.filter(|_| is_timed).collect();
        likeliest.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut best, mut lengths) = (LEAST_GAIN * members as f32, vec![0; members]);
        let (mut tokens, mut counts, mut depth) = (members as f32, lengths.clone(), 0);
        for (rows, (odds, member)) in (members + 1..=most_rows).zip(likeliest) {
            (tokens, counts[member]) = (tokens + odds, counts[member] + 1);
            depth = if offers[member].is_drafted { depth.max(counts[member]) } else { depth };
            let rate = tokens / (self.cost(members, rows) + depth as f32 * self.guess_cost);
            if rate > best {
                (best, lengths) = (rate, counts.clone());
            }
        }
        lengths
    }

    /// Whether one more guess after these would make a lone sequence faster.
    pub fn is_worth_more(&self, draft: &[Guess]) -> bool {
        let odds: f32 = draft.iter().map(|guess| self.by_chance[class(guess)]).product();
        let cost = |guesses: usize| self.cost(1, 1 + guesses) + guesses as f32 * self.guess_cost;
        // The time would otherwise go to the next round, at the usual rate.
        let usual = self.drafter_odds(draft.len()).iter().sum::<f32>() + 1.0;
        odds * self.acceptance > (cost(draft.len() + 1) - cost(draft.len())) * usual / cost(draft.len())
    }

    /// So many of the drafter's guesses were right.
    pub fn judge(&mut self, draft: &[Guess], right: usize) {
        for (index, guess) in draft.iter().enumerate().take(right + 1) {
            let (outcome, by_chance) = (f32::from(index < right), &mut self.by_chance[class(guess)]);
            self.outcomes += 1.0;
            self.acceptance += self.outcomes.recip().max(JUDGING) * (outcome - self.acceptance);
            *by_chance += JUDGING * (outcome - *by_chance);
        }
    }

    pub fn learn_drafting(&mut self, each: Duration) {
        if let Some(plain) = self.plain_seconds {
            self.guess_cost +=
                COST_LEARNING * ((each.as_secs_f32() / plain).min(3.0 * self.guess_cost) - self.guess_cost);
        }
    }

    /// Timings are bounded before they count, since a thread that was set aside makes one many times too long.
    pub fn learn(&mut self, members: usize, rows: usize, took: Duration) {
        let seconds = took.as_secs_f32().max(1e-9);
        if rows == members {
            let old = self.plain_seconds.filter(|&old| old < 2.0 * seconds).unwrap_or(seconds);
            (self.plain_seconds, self.steps_untimed) = (Some(old + LEARNING * (seconds.min(2.0 * old) - old)), 0);
            for (&(members, rows), cost) in &mut self.costs {
                *cost += FORGETTING * (first_cost(members, rows) - *cost);
            }
            self.guess_cost += FORGETTING * (FIRST_GUESS_COST - self.guess_cost);
            self.acceptance += FORGIVING * (FIRST_ACCEPTANCE - self.acceptance).max(0.0);
        } else if let Some(plain) = self.plain_seconds {
            let old = self.cost(members, rows);
            self.costs.insert((members, rows), old + COST_LEARNING * ((seconds / plain).clamp(1.0, 3.0 * old) - old));
            self.steps_untimed += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn repeats(odds: f32) -> Offer {
        Offer { odds: (1..8).map(|depth| odds.powi(depth)).collect(), is_drafted: false }
    }

    /// The speed over plain decoding's, when each guess has these odds and each extra row this cost. With a cost for each
    /// guess they are a drafter's, whose odds have to be learned.
    fn gain(odds: f32, row_cost: f32, guess_cost: Option<f32>) -> f32 {
        let (mut payoff, mut random, mut tokens, mut seconds) = (Payoff::default(), StdRng::seed_from_u64(1), 0, 0.0);
        for _ in 0..2000 {
            let offer = guess_cost.map_or(repeats(odds), |_| Offer { odds: payoff.drafter_odds(7), is_drafted: true });
            let count = payoff.choose(&[offer], 8, None)[0];
            let (took, right) =
                (1.0 + row_cost * count as f32, (0..count).take_while(|_| random.random::<f32>() < odds).count());
            payoff.learn(1, 1 + count, Duration::from_secs_f32(took));
            if let Some(cost) = guess_cost.filter(|_| count > 0) {
                payoff.learn_drafting(Duration::from_secs_f32(cost));
                payoff.judge(&vec![Guess { token: 0, chance: 0.5, among: vec![] }; count], right);
            }
            (tokens, seconds) = (tokens + 1 + right, seconds + took + guess_cost.unwrap_or(0.0) * count as f32);
        }
        tokens as f32 / seconds
    }

    #[test]
    fn guesses_are_checked_only_while_that_pays() {
        assert!(gain(0.95, 0.05, None) > 4.5 && gain(0.95, 0.4, None) > 1.6 && gain(0.4, 0.02, None) > 1.45);
        for (odds, row_cost) in [(0.05, 0.1), (0.3, 0.5), (0.6, 1.0), (0.95, 1.0), (0.99, 2.0)] {
            assert!(
                gain(odds, row_cost, None) > 0.97,
                "{} at odds {odds} and cost {row_cost}",
                gain(odds, row_cost, None)
            );
        }
    }

    #[test]
    fn a_drafter_goes_as_deep_as_pays_and_all_but_stops_if_it_is_wrong_or_slow() {
        assert!(gain(0.8, 0.03, Some(0.03)) > 2.6 && gain(0.7, 0.3, Some(0.05)) > 1.2);
        for (odds, row_cost, guess_cost) in [(0.0, 0.03, 0.03), (0.0, 0.3, 0.05), (0.1, 0.1, 0.1), (0.6, 0.1, 0.8)] {
            let gain = gain(odds, row_cost, Some(guess_cost));
            assert!(gain > 0.97, "{gain} at odds {odds} and costs {row_cost} and {guess_cost}");
        }
    }

    #[test]
    fn a_drafter_that_is_never_right_is_dropped_within_twenty_rounds() {
        let mut payoff = Payoff::default();
        payoff.learn(1, 1, Duration::from_secs(1));
        (0..20).for_each(|_| payoff.judge(&[Guess { token: 0, chance: 0.5, among: vec![] }], 0));
        assert_eq!(payoff.choose(&[Offer { odds: payoff.drafter_odds(7), is_drafted: true }], 8, None), [0]);
    }

    #[test]
    fn rows_go_to_the_likeliest_guesses() {
        let mut payoff = Payoff::default();
        payoff.learn(2, 2, Duration::from_secs(1));
        assert_eq!(payoff.choose(&[repeats(0.1), repeats(0.99)], 8, None), [0, 6]);
        assert_eq!(payoff.choose(&[repeats(0.1), repeats(0.99)], 8, Some(5)), [3, 3]);
    }
}
