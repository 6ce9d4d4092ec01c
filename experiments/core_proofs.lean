-- Proofs that need only Lean 4's core library. A blank line ends each.

theorem swap_tail (a b c : Nat) : a + b + c = a + (c + b) := by
  rw [Nat.add_assoc]
  rw [Nat.add_comm b c]

theorem swap_factors (a b c : Nat) : a * b * c = a * (c * b) := by
  rw [Nat.mul_assoc]
  rw [Nat.mul_comm b c]

theorem drop_zero (a b : Nat) : 0 + a + b = b + a := by
  rw [Nat.zero_add]
  exact Nat.add_comm a b

theorem drop_one (a b : Nat) : 1 * a * b = b * a := by
  rw [Nat.one_mul]
  exact Nat.mul_comm a b

theorem spread_left (a b c : Nat) : a * (b + c) = a * c + a * b := by
  rw [Nat.mul_add]
  exact Nat.add_comm (a * b) (a * c)

theorem spread_right (a b c : Nat) : (a + b) * c = c * a + b * c := by
  rw [Nat.add_mul]
  rw [Nat.mul_comm a c]

theorem twice_over (a : Nat) : a * 2 = a + a := by
  rw [Nat.mul_comm]
  exact Nat.two_mul a

theorem zero_factor (a b : Nat) : 0 * a + b = b := by
  rw [Nat.zero_mul]
  exact Nat.zero_add b

theorem self_gap (a b : Nat) : a - a + b = b := by
  rw [Nat.sub_self]
  rw [Nat.zero_add]

theorem undo_add (a b : Nat) : b + a - b = a := by
  rw [Nat.add_comm]
  exact Nat.add_sub_cancel a b

theorem rotate_sum (a b c : Nat) : a + (b + c) = c + (a + b) := by
  rw [Nat.add_comm c]
  symm
  exact Nat.add_assoc a b c

theorem rotate_product (a b c : Nat) : a * (b * c) = c * (a * b) := by
  rw [Nat.mul_comm c]
  symm
  exact Nat.mul_assoc a b c

theorem chain_le (a b c : Nat) (h : a ≤ b) (k : b < c) : a ≤ c := by
  apply Nat.le_trans h
  exact Nat.le_of_lt k

theorem chain_lt (a b : Nat) (h : a < b) : a < b + 1 := by
  apply Nat.lt_trans h
  exact Nat.lt_succ_self b

theorem grows (a b c : Nat) (h : a ≤ b) : a ≤ b + c := by
  apply Nat.le_trans h
  exact Nat.le_add_right b c

theorem grows_left (a b c : Nat) (h : a ≤ b) : a ≤ c + b := by
  apply Nat.le_trans h
  exact Nat.le_add_left b c

theorem shrinks (a b c : Nat) (h : a ≤ c) : a - b ≤ c := by
  apply Nat.le_trans (Nat.sub_le a b)
  exact h

theorem no_cycle (a b : Nat) (h : a < b) : ¬ b < a := by
  intro k
  apply Nat.lt_irrefl a
  exact Nat.lt_trans h k

theorem remainder_small (a n : Nat) : a % (n + 1) < n + 1 := by
  apply Nat.mod_lt
  exact Nat.succ_pos n

theorem square_positive (n : Nat) (h : 0 < n) : 0 < n * n + 0 := by
  rw [Nat.add_zero]
  exact Nat.mul_pos h h

theorem squeezed (a b : Nat) (h : a ≤ b) (k : b < a + 1) : a = b := by
  apply Nat.le_antisymm h
  exact Nat.le_of_lt_succ k

theorem divides_product (a b : Nat) : a ∣ b * a := by
  rw [Nat.mul_comm]
  exact Nat.dvd_mul_right a b

theorem divides_sum (a b : Nat) (h : a ∣ b) : a ∣ b + a := by
  apply Nat.dvd_add h
  exact Nat.dvd_refl a

theorem gcd_divides (a b : Nat) : Nat.gcd b a ∣ a := by
  rw [Nat.gcd_comm]
  exact Nat.gcd_dvd_left a b

theorem powers_add (a m n : Nat) : a ^ (m + n) = a ^ n * a ^ m := by
  rw [Nat.pow_add]
  rw [Nat.mul_comm]

theorem larger_of (a b : Nat) : a ≤ max b a := by
  rw [Nat.max_comm]
  exact Nat.le_max_left a b

theorem smaller_of (a b : Nat) : min b a ≤ a := by
  rw [Nat.min_comm]
  exact Nat.min_le_left a b

theorem length_swap (s t : List Nat) : (s ++ t).length = t.length + s.length := by
  rw [List.length_append]
  exact Nat.add_comm _ _

theorem length_both (f : Nat → Nat) (s : List Nat) : (s.map f).reverse.length = s.length := by
  rw [List.length_reverse]
  rw [List.length_map]

theorem append_nothing (s t : List Nat) : (s ++ []).reverse.reverse ++ t = s ++ t := by
  rw [List.append_nil]
  rw [List.reverse_reverse]

theorem reverse_halves (s t : List Nat) : (s.reverse ++ t).reverse = t.reverse ++ s := by
  rw [List.reverse_append]
  rw [List.reverse_reverse]

theorem regroup (r s t : List Nat) : r ++ s ++ t ++ [] = r ++ (s ++ t) := by
  rw [List.append_nil]
  exact List.append_assoc r s t

theorem flip_and (p q : Prop) (h : p ∧ q) : q ∧ p := by
  apply And.intro
  exact And.right h
  exact And.left h

theorem flip_or (p q : Prop) (h : p ∨ q) : q ∨ p := by
  apply Or.elim h
  exact Or.inr
  exact Or.inl

theorem weaken (p q r : Prop) (h : p ∧ q) : p ∨ r := by
  apply Or.inl
  exact And.left h

theorem middle (p q r : Prop) (h : q) : p ∨ q ∨ r := by
  apply Or.inr
  apply Or.inl
  exact h

theorem compose (p q r : Prop) (f : p → q) (g : q → r) : p ∧ p → r := by
  intro h
  apply g
  apply f
  exact And.left h

theorem contrapose (p q : Prop) (h : p ↔ q) (k : ¬ q) : ¬ p := by
  intro hp
  apply k
  exact Iff.mp h hp

theorem link (a b c : Nat) (h : b = a) (k : b = c) : a = c := by
  apply Eq.trans (Eq.symm h)
  exact k

theorem witness (n : Nat) : ∃ m, n < m := by
  apply Exists.intro (n + 1)
  exact Nat.lt_succ_self n

theorem int_swap (a b c : Int) : a + b + c = b + (a + c) := by
  rw [Int.add_comm a b]
  exact Int.add_assoc b a c

theorem int_units (a b : Int) : a * 1 * b = b * a := by
  rw [Int.mul_one]
  exact Int.mul_comm a b

theorem int_signs (a b : Int) : - -a + 0 + b = a + b := by
  rw [Int.neg_neg]
  rw [Int.add_zero]

theorem int_spread (a b c : Int) : a * (b + c) = b * a + a * c := by
  rw [Int.mul_add]
  rw [Int.mul_comm a b]

theorem bool_swap (a b : Bool) : (!(!a) && b) = (b && a) := by
  rw [Bool.not_not]
  exact Bool.and_comm a b

theorem even_sum (a b : Nat) (h : a % 2 = 0) (k : b % 2 = 0) : (a + b) % 2 = 0 := by
  rw [Nat.add_mod]
  rw [h]
  rw [k]

theorem count_up (n : Nat) : 0 + n = n := by
  induction n with
  | zero => rfl
  | succ k ih => rw [Nat.add_succ, ih]

theorem halves (a b : Nat) (h : 2 * a + 1 ≤ 2 * b) : a + 1 ≤ b := by
  apply Nat.succ_le_of_lt
  omega
