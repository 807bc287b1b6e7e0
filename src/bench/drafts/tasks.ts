const PASSAGE = `The ferry left the harbour at six, before the bakers had opened their shutters. Fog lay on the water so \
thickly that the pilot steered by the sound of the bell on the northern buoy. There were eleven passengers, most of them \
farmers taking cheese and wool to the market on the mainland, and one was a surveyor who had come to measure the cliffs. \
She had spent a week on the island and filled three notebooks with figures. According to her sums, the western shore was \
retreating by almost a metre each year, and the old chapel would fall into the sea within a generation. Nobody on board \
seemed troubled by the news. The chapel had been moved twice already, the pilot said, stone by stone, and there was \
plenty of island left to move it to.`;

const CODE = `def summarize(orders, minimum):
    """Group the orders by customer, and total those above a minimum."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        if amount < minimum:
            continue
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer:<20} {total:>10.2f}")
    return ranked`;

/** From what a lookup can hardly guess to what it can almost always. */
export const TASKS: Readonly<Record<string, readonly string[]>> = {
  Chat: [
    "Why do leaves change colour in autumn?",
    "Suggest a plan for a first weekend in Lisbon.",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
  ],
  "Code editing": [
    `Rename the variable totals to sums in this function, and show the whole function.\n\n\`\`\`python\n${CODE}\n\`\`\``,
    `Add type hints to this function, and show the whole function.\n\n\`\`\`python\n${CODE}\n\`\`\``,
  ],
  "Quoted passage": [`Repeat this text exactly, word for word.\n\n${PASSAGE}`],
};
