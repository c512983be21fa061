//! `CUDA_VISIBLE_DEVICES`, which was written for a machine's own cards, and what it asks of a choice from the pool.
//!
//! The client applies the variable to the GPUs that were chosen, as NVIDIA's driver does to a machine's: it stops at
//! the first item that names none, and says nothing. So the choice must hold all that the variable names.

use outboard_base::units::hex;
use outboard_protocol::control::Card;

use crate::choose::{Choice, ChooseError, Count, Offer, Wanted, spread};
use crate::distinct_ids;
use crate::job::Rank;

/// The variable's name.
pub const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// Values by which users and batch systems mean no GPU, beside a negative number.
const HIDING: [&str; 4] = ["", "none", "void", "nodevfiles"];

/// A value of the variable that asks for at least one GPU.
#[derive(Clone, Debug)]
pub struct Visible {
    setting: String,
    items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Number(usize),
    /// The first hexadecimal digits of a UUID.
    Uuid(String),
    Malformed,
}

/// What the numbers in the variable stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    /// Places among the GPUs that are chosen. A pool's GPUs have no numbers of their own.
    Places,
    /// This machine's cards, which a private server offers.
    Cards,
}

/// GPUs that were chosen to suit the variable.
pub struct VisibleChoice {
    /// In the order in which the program numbers them, before the variable is applied.
    pub choices: Vec<Choice>,
    /// What the variable must become, if it does not pick among those as it is.
    pub new_setting: Option<String>,
}

impl Item {
    fn parse(text: &str) -> Item {
        match text.strip_prefix("GPU-") {
            Some(digits) => Item::Uuid(digits.replace('-', "").to_lowercase()),
            None => text.parse().map_or(Item::Malformed, Item::Number),
        }
    }

    /// The place among `uuids` of the one GPU that it names.
    fn place_among(&self, uuids: &[[u8; 16]]) -> Option<usize> {
        match self {
            Item::Number(number) => Some(*number).filter(|&number| number < uuids.len()),
            Item::Uuid(digits) => {
                let mut named = (0..uuids.len()).filter(|&place| hex(&uuids[place]).starts_with(digits));
                named.next().filter(|_| named.next().is_none())
            }
            Item::Malformed => None,
        }
    }
}

impl Visible {
    /// `None` if the variable is unset, or hides every GPU on purpose.
    pub fn of_this_process() -> Option<Visible> {
        Visible::parse(&std::env::var_os(VARIABLE)?.to_string_lossy())
    }

    fn parse(setting: &str) -> Option<Visible> {
        let ends_list = |item: &str| HIDING.contains(&item.to_lowercase().as_str()) || item.starts_with('-');
        let listed = setting.split(',').map(str::trim).take_while(|item| !ends_list(item));
        let items: Vec<Item> = listed.map(Item::parse).collect();
        if items.is_empty() { None } else { Some(Visible { setting: setting.into(), items }) }
    }

    /// The places among `uuids` that the variable names. It is an error if any item names none, or the same as another.
    fn places_among(&self, uuids: &[[u8; 16]]) -> Result<Vec<usize>, ChooseError> {
        self.check_form()?;
        let places: Option<Vec<usize>> = self.items.iter().map(|item| item.place_among(uuids)).collect();
        let Some(places) = places else {
            let offered = match uuids.len() {
                1 => "the one GPU on offer, number 0".into(),
                count => format!("the {count} GPUs on offer, numbered from 0"),
            };
            return Err(self.error(format!("names something other than {offered}")));
        };
        if has_repeat(&places) {
            return Err(self.error("names a GPU twice"));
        }
        Ok(places)
    }

    /// Whether a process that has the GPUs with these UUIDs sees all that the variable asks for.
    pub(crate) fn check(&self, uuids: &[[u8; 16]]) -> Result<(), ChooseError> {
        let asked = Visible { setting: self.setting.clone(), items: self.items[..self.implied_count()].into() };
        asked.places_among(uuids).map(drop)
    }

    /// How many GPUs the variable asks for. The list of an MPI rank is its host's, from which it takes one.
    fn implied_count(&self) -> usize {
        if Rank::of_this_process().is_some() { 1 } else { self.items.len() }
    }

    /// How many GPUs a process must take for the variable to pick among them, where nothing can change the variable.
    pub(crate) fn count_to_pick_among(&self, offered: usize) -> Count {
        let needs = |item: &Item| match item {
            Item::Number(number) => number.saturating_add(1),
            Item::Uuid(_) => offered,
            Item::Malformed => 1,
        };
        let count = self.items.iter().take(self.implied_count()).map(needs).max().unwrap_or(1);
        Count::Exactly(count.min(offered).max(1))
    }

    /// As [`spread::choose`], so that the program sees all that the variable asks for. `asked` is the count that the
    /// user gave, which stands in for that of `wanted`.
    pub fn choose(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        asked: Option<Count>,
        numbers: Numbers,
        job: &str,
    ) -> Result<VisibleChoice, ChooseError> {
        self.check_form()?;
        let implied = self.implied_count();
        let names_cards = numbers == Numbers::Cards || self.items.iter().all(|item| matches!(item, Item::Uuid(_)));
        let all_numbers = self.items.iter().all(|item| matches!(item, Item::Number(_)));
        let choices = match asked {
            None if names_cards => self.choose_named(offers, wanted, implied, job)?,
            Some(Count::Exactly(count)) if names_cards => self.choose_named(offers, wanted, count, job)?,
            None if all_numbers => self.choose_any(offers, wanted, implied, job)?,
            _ => {
                let count = asked.unwrap_or(Count::All);
                let choices = spread::choose(offers, &Wanted { count, ..wanted.clone() }, job)?;
                let only_counts = all_numbers && count == Count::Exactly(self.items.len());
                match self.places_among(&uuids_of(&choices, offers)) {
                    Ok(_) => return Ok(VisibleChoice { choices, new_setting: None }),
                    Err(_) if only_counts => choices,
                    Err(error) => return Err(error),
                }
            }
        };
        let places: Vec<String> = (0..choices.len()).map(|place| place.to_string()).collect();
        Ok(VisibleChoice { choices, new_setting: Some(places.join(",")) })
    }

    fn choose_any(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        count: usize,
        job: &str,
    ) -> Result<Vec<Choice>, ChooseError> {
        let wanted = Wanted { count: Count::Exactly(count), ..wanted.clone() };
        spread::choose(offers, &wanted, job).map_err(|error| match error {
            ChooseError::TooFew { wanted, offered } | ChooseError::TooFewHandedDown { wanted, offered }
                if count > 1 =>
            {
                self.error(format!("asks for {wanted}, but the pool offers {offered}"))
            }
            error => error,
        })
    }

    /// Chooses up to `count` of the very cards that the variable names, in its order.
    fn choose_named(
        &self,
        offers: &mut [Offer],
        wanted: &Wanted,
        count: usize,
        job: &str,
    ) -> Result<Vec<Choice>, ChooseError> {
        let all: Vec<Choice> = offers.iter().flat_map(choices_of).collect();
        let places = self.places_among(&uuids_of(&all, offers))?;
        let named: Vec<Choice> = places.into_iter().map(|place| all[place].clone()).collect();
        for Offer { connection, gpus } in offers.iter_mut() {
            gpus.retain(|gpu| named.contains(&Choice { server: connection.address().clone(), gpu: gpu.index }));
        }
        let chosen = self.choose_any(offers, wanted, count.min(named.len()), job)?;
        Ok(named.into_iter().filter(|choice| chosen.contains(choice)).collect())
    }

    fn check_form(&self) -> Result<(), ChooseError> {
        if self.items.contains(&Item::Malformed) {
            return Err(self.error("is not a list of GPUs' numbers or UUIDs"));
        }
        if has_repeat(&self.items) {
            return Err(self.error("names a GPU twice"));
        }
        Ok(())
    }

    fn error(&self, problem: impl Into<String>) -> ChooseError {
        ChooseError::Visible { setting: self.setting.clone(), problem: problem.into() }
    }
}

fn has_repeat<T: PartialEq>(items: &[T]) -> bool {
    (1..items.len()).any(|at| items[..at].contains(&items[at]))
}

fn choices_of(offer: &Offer) -> impl Iterator<Item = Choice> {
    offer.gpus.iter().map(|gpu| Choice { server: offer.connection.address().clone(), gpu: gpu.index })
}

/// The UUIDs that a program with these GPUs sees.
fn uuids_of(choices: &[Choice], offers: &[Offer]) -> Vec<[u8; 16]> {
    let card = |choice: &Choice| -> Option<&Card> {
        let offer = offers.iter().find(|offer| *offer.connection.address() == choice.server)?;
        Some(&offer.gpus.iter().find(|gpu| gpu.index == choice.gpu)?.card)
    };
    distinct_ids(choices.iter().filter_map(card)).into_iter().map(|(uuid, _)| uuid).collect()
}
