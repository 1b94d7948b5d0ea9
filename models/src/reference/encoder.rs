//! Runs encoders in plain f32, and a model on what one has made of images.

use kernels_ir::task::Pooling;

use super::rows::{Activations, add_scaled, sigmoid};
use super::scene::{Scene, Spot};
use super::{Choices, run_in};
use crate::Model;

/// An image as its encoder takes it: its sides are whole tokens, and it has three bytes for each pixel.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// Its width and its height.
    pub size: [usize; 2],
    pub rgb: &'a [u8],
}

/// A text's vector, or the one score of a pair whose second segment starts at `second`.
///
/// # Panics
///
/// If the model neither embeds nor ranks, or there is no token.
pub fn embedding(model: &Model, tokens: &[u32], second: Option<usize>) -> Vec<f32> {
    let spot =
        |position| Spot { segment: second.is_some_and(|second| position >= second).into(), ..Spot::at(position) };
    let scene = Scene { spots: (0..tokens.len()).map(spot).collect(), ..Scene::default() };
    let mut rows = run_in(model, tokens, &scene, &Choices::new()).0;
    let pooled = match model.graph.task.pooling().expect("the model embeds or ranks") {
        Pooling::First => rows.swap_remove(0),
        Pooling::Last => rows.swap_remove(tokens.len() - 1),
        Pooling::Mean => rows.iter().fold(vec![0.0; rows[0].len()], |mut sum, row| {
            add_scaled(&mut sum, (tokens.len() as f32).recip(), row);
            sum
        }),
    };
    match model.graph.task {
        kernels_ir::task::Task::Rank { .. } => vec![sigmoid(pooled[0] - pooled.get(1).unwrap_or(&0.0))],
        _ => pooled,
    }
}

/// What the model's encoder gives for each of an image's tokens.
///
/// # Panics
///
/// If it has none.
pub fn image_rows(model: &Model, Image { size: [width, height], rgb }: Image<'_>) -> Activations {
    let eyes = model.eyes.as_deref().expect("the model has an encoder");
    let optics = eyes.graph.task.optics().expect("an encoder of images has optics");
    let (patch, merge, mut scene) = (optics.patch, optics.merge, Scene::default());
    let grid = [height / patch, width / patch];
    for index in 0..grid[0] * grid[1] {
        let (token, inner, across) = (index / optics.group(), index % optics.group(), grid[1] / merge);
        let [y, x] = [token / across * merge + inner / merge, token % across * merge + inner % merge];
        let number = |at: usize| {
            let (colour, pixel) =
                (at / (patch * patch), (y * patch + at / patch % patch) * width + x * patch + at % patch);
            (f32::from(rgb[3 * pixel + colour]) / 255.0 - optics.mean[colour]) / optics.deviation[colour]
        };
        scene.given.insert(index, (0..optics.patch_width()).map(number).collect());
        scene.spots.push(Spot { turns: [0, y, x], grid, ..Spot::at(index) });
    }
    run_in(eyes, &[], &scene, &Choices::new()).0
}

/// The logits that follow each token, where each image takes the place of the tokens from its position on.
pub fn logits_with_images(model: &Model, tokens: &[u32], images: &[(usize, Image<'_>)]) -> Activations {
    let (mut tokens, mut scene, mut turn) = (tokens.to_vec(), Scene::default(), 0);
    while scene.spots.len() < tokens.len() {
        let start = scene.spots.len();
        let Some(&(_, image)) = images.iter().find(|(position, _)| *position == start) else {
            scene.spots.push(Spot { turns: [turn; 3], ..Spot::at(start) });
            turn += 1;
            continue;
        };
        let (rows, optics) = (image_rows(model, image), model.optics().expect("the model has an encoder"));
        let ([across, down], count) = (image.size.map(|pixels| pixels / optics.side()), rows.len());
        for (index, row) in rows.into_iter().enumerate() {
            let turns =
                if optics.has_axes { [turn, turn + index / across, turn + index % across] } else { [turn + index; 3] };
            scene.spots.push(Spot { turns, image_end: start + count - 1, ..Spot::at(start + index) });
            scene.given.insert(start + index, row);
            tokens[start + index] = 0;
        }
        turn += if optics.has_axes { across.max(down) } else { count };
    }
    run_in(model, &tokens, &scene, &Choices::new()).0
}
